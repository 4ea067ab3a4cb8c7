"""Llama, and the layers that its descendants reuse."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stage.kernels.base import Attention, Branch, LinearKind
from stage.layers.weight_loader import WeightLoader
from stage.models.base import Model
from stage.models.config import ModelConfig, read_llama_fields


class LlamaLayer:
    """A layer has two branches, `attend` and `mlp`, whose outputs are added to the residual."""

    def __init__(self, config: ModelConfig, weights: WeightLoader, index: int) -> None:
        self.index = index
        self.name = name = f"model.layers.{index}"
        hidden, ffn, eps = config.hidden_size, config.intermediate_size, config.eps
        q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"

        qkv = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
        self.input_layernorm = weights.norm(f"{name}.input_layernorm", hidden, eps)
        self.qkv_proj = weights.linear(qkv, hidden, bias=config.qkv_bias)
        self.o_proj = weights.linear(
            {f"{attn}.o_proj": hidden}, q, LinearKind.BRANCH, bias=config.out_bias
        )
        norms = f"{attn}.q_norm", f"{attn}.k_norm"
        self.qk_norm = weights.qk_norm(norms, config.head_dim, eps) if config.qk_norm else None

        gate_up = {f"{mlp}.gate_proj": ffn, f"{mlp}.up_proj": ffn}
        self.post_attention_layernorm = weights.norm(
            f"{name}.post_attention_layernorm", hidden, eps
        )
        self.gate_up_proj = weights.linear(gate_up, hidden, LinearKind.GATED, bias=config.mlp_bias)
        self.down_proj = weights.linear(
            {f"{mlp}.down_proj": hidden}, ffn, LinearKind.BRANCH, bias=config.mlp_bias
        )

    def attend(self, x: Tensor, attention: Attention) -> Branch:
        return Branch(self.o_proj(attention(self.qkv_proj(x), self.index, self.qk_norm)))

    def mlp(self, x: Tensor) -> Branch:
        return Branch(self.down_proj(self.gate_up_proj(x)))


class Llama(Model):
    layer_type = LlamaLayer

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        hidden = config.hidden_size
        self.embed_tokens = weights.embedding("model.embed_tokens", config.vocab_size, hidden)
        self.layers = [self.layer_type(config, weights, i) for i in range(config.num_layers)]
        self.norm = weights.norm("model.norm", hidden, config.eps)
        head = {"lm_head": config.vocab_size}
        self.lm_head = self.embed_tokens if config.tie_embeddings else weights.linear(head, hidden)

    @staticmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        return read_llama_fields(raw)

    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor:
        return self.embed_tokens.lookup(tokens)

    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        branch = None  # each norm first adds the previous branch to `state`, in the same kernel
        for layer in self.layers:
            branch = layer.attend(layer.input_layernorm(state, add=branch), attention)
            branch = layer.mlp(layer.post_attention_layernorm(state, add=branch))
        assert branch is not None
        return self.end_loop(state, branch)

    def end_loop(self, state: Tensor, branch: Branch) -> Tensor:
        return self.norm(state, add=branch).float()

    def coda(self, state: Tensor, attention: Attention | None) -> Tensor:
        return state.to(self.kernels.dtype)
