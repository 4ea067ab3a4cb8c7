"""Llama, and the layers that its descendants reuse."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stage.kernels.base import Attention
from stage.layers.weight_loader import Weights
from stage.models.base import Model
from stage.models.config import ModelConfig, read_llama_fields


class LlamaLayer:
    """Two branches. Each returns what is to be added to the residual stream."""

    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        self.index = index
        self.name = name = f"model.layers.{index}"
        hidden, wide = config.hidden, config.intermediate
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"

        qkv = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
        self.attention_norm = weights.norm(f"{name}.input_layernorm", hidden, config.eps)
        self.qkv = weights.linear(qkv, hidden, bias=config.qkv_bias)
        self.out = weights.linear({f"{attn}.o_proj": hidden}, q, bias=config.out_bias)

        gate_up = {f"{mlp}.gate_proj": wide, f"{mlp}.up_proj": wide}
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", hidden, config.eps)
        self.gate_up = weights.linear(gate_up, hidden, bias=config.mlp_bias)
        self.gated = weights.kernels.gated
        self.down = weights.linear({f"{mlp}.down_proj": hidden}, wide, bias=config.mlp_bias)

    def attend(self, x: Tensor, attention: Attention) -> Tensor:
        return self.out(attention(self.qkv(x), self.index))

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(self.gated(self.gate_up(x)))


class Llama(Model):
    layer_type = LlamaLayer

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.embedding = weights.embedding("model.embed_tokens", config.vocab, config.hidden)
        self.layers = [self.layer_type(config, weights, index) for index in range(config.layers)]
        self.norm = weights.norm("model.norm", config.hidden, config.eps)
        head = {"lm_head": config.vocab}
        self.logits = self.embedding if config.tied else weights.linear(head, config.hidden)

    @staticmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        return read_llama_fields(raw)

    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor:
        return self.embedding.rows(tokens)

    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        branch = None  # each norm first adds the last branch to `state`, in the same pass
        for layer in self.layers:
            branch = layer.attend(layer.attention_norm(state, add=branch), attention)
            branch = layer.mlp(layer.mlp_norm(state, add=branch))
        assert branch is not None
        return self.end_loop(state, branch)

    def end_loop(self, state: Tensor, branch: Tensor) -> Tensor:
        return self.norm(state, add=branch).float()

    def coda(self, state: Tensor, attention: Attention | None) -> Tensor:
        return state.to(self.kernels.dtype)
