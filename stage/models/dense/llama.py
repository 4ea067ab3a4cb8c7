"""Llama, and the layers that its descendants reuse."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import ClassVar

import torch
from torch import Tensor

from stage.kernels.base import Attention, Branch, Linear, Norm
from stage.layers.draft_layer import DraftLayer
from stage.layers.experts import load_experts
from stage.layers.mlp import PROJECTIONS, load_mlp
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig
from stage.models.base import Model
from stage.models.config import ModelConfig, read_llama_fields


class LlamaLayer:
    """A layer has two branches, `attend` and `mlp`, whose outputs are added to the residual."""

    # The norms before the two branches, and those on their outputs if the family has any.
    input_norms: ClassVar[tuple[str, ...]] = "input_layernorm", "post_attention_layernorm"
    output_norms: ClassVar[tuple[str | None, ...]] = None, None
    mlp_projections: ClassVar[tuple[str, ...]] = PROJECTIONS

    def __init__(
        self, config: ModelConfig, weights: WeightLoader, index: int, name: str | None = None
    ) -> None:
        self.index, name, hidden = index, name or f"model.layers.{index}", config.hidden_size

        def norm(own_name: str) -> Norm:
            return weights.norm(f"{name}.{own_name}", hidden, config.eps, config.norm_offset)

        self.before_attention, self.before_mlp = map(norm, self.input_norms)
        self.after_attention, self.after_mlp = (norm(n) if n else None for n in self.output_norms)
        self.load_attention(config, weights, f"{name}.self_attn")
        self.feed_forward = self.load_feed_forward(config, weights, name)

    def load_attention(self, config: ModelConfig, weights: WeightLoader, name: str) -> None:
        own = config.attention_index(self.index)
        self.kv_layer = config.cache_groups.places[own].layer
        order = config.attention[own].rope.element_order(config.head_dim)
        self.qkv_proj = self.load_qkv(config, weights, name, order)
        sizes = config.hidden_size, config.num_heads * config.head_dim
        self.o_proj = weights.split_by_input(f"{name}.o_proj", *sizes, config.out_bias)
        norms, eps, offset = (f"{name}.q_norm", f"{name}.k_norm"), config.eps, config.norm_offset
        qk_norm = weights.qk_norm(norms, order, eps, offset) if config.qk_norm else None
        self.spec = config.attention_spec(own, qk_norm)

    def load_qkv(
        self, config: ModelConfig, weights: WeightLoader, name: str, order: Tensor
    ) -> Linear:
        """Build q, k and v. `order` is that of the elements of each head of q and of k."""
        return load_separate_qkv(config, weights, name, order)

    def load_feed_forward(self, config: ModelConfig, weights: WeightLoader, layer: str) -> Linear:
        name, hidden, experts = f"{layer}.mlp", config.hidden_size, config.experts
        if experts and self.index in experts.layers:
            return load_experts(weights, name, experts, hidden, config.activation)
        width, bias = config.intermediate_size, config.mlp_bias
        return load_mlp(weights, name, width, hidden, config.activation, self.mlp_projections, bias)

    def attend(self, x: Tensor, attention: Attention) -> Branch:
        attended = attention(self.qkv_proj(x), self.kv_layer, self.spec)
        return Branch(self.o_proj(attended), self.after_attention)

    def mlp(self, x: Tensor) -> Branch:
        return Branch(self.feed_forward(x), self.after_mlp)


def load_separate_qkv(
    config: ModelConfig, weights: WeightLoader, name: str, order: Tensor
) -> Linear:
    heads = {
        f"{name}.q_proj": (config.num_heads, order),
        f"{name}.k_proj": (config.num_kv_heads, order),
        f"{name}.v_proj": (config.num_kv_heads, torch.arange(config.head_dim)),
    }
    return weights.split_by_heads(heads, config.hidden_size, config.qkv_bias)


class Llama(Model):
    layer_type = LlamaLayer
    layers: Sequence[LlamaLayer]

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        hidden = config.hidden_size
        self.embed_tokens, self.lm_head = weights.embedding_and_head(
            "model.embed_tokens", config.vocab_size, hidden, config.tie_embeddings
        )
        self.layers = [self.layer_type(config, weights, i) for i in range(config.num_layers)]
        eps, offset = config.eps, config.norm_offset
        self.norm = weights.norm("model.norm", hidden, eps, offset)
        if config.has_draft_layer and (names := self.draft_names(config)):
            layer = self.load_last_layer(weights)
            self.draft_layer = DraftLayer(weights, names, layer, hidden, eps, offset)

    def load_last_layer(self, weights: WeightLoader) -> LlamaLayer:
        """Load the layer that follows the model's own, and is for drafts."""
        return self.layer_type(self.config, weights, self.config.num_layers)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return read_llama_fields(raw).without_windows(raw)

    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor:
        return self.embed_tokens.lookup(tokens)

    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        branch = None  # each norm first adds the previous branch to `state`, in the same kernel
        for layer, added in zip(self.layers, chain(self.deepstack, repeat(None)), strict=False):
            branch = layer.attend(layer.before_attention(state, add=branch), attention)
            branch = layer.mlp(layer.before_mlp(state, add=branch))
            if added is not None:
                state += added[: len(state)]
        assert branch is not None
        return self.end_loop(state, branch)

    def end_loop(self, state: Tensor, branch: Branch) -> Tensor:
        return self.norm(state, add=branch).float()

    def coda(self, state: Tensor, attention: Attention | None) -> Tensor:
        return state.to(self.kernels.dtype)
