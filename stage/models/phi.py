"""Phi-3 and Phi-4: Llama with fused projections, and RoPE that may turn only part of a head."""

import torch

from stage.kernels.base import Linear, LinearKind
from stage.layers.mlp import load_mlp
from stage.layers.rope import rope_fields
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, require_off
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.llama import Llama, LlamaLayer

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
_DEFAULTS |= {"original_max_position_embeddings": 4096}


class Phi3Layer(LlamaLayer):
    def load_qkv(self, config: ModelConfig, weights: WeightLoader, name: str) -> Linear:
        heads, head_dim = config.num_heads + 2 * config.num_kv_heads, config.head_dim
        weight = weights.matrix(f"{name}.qkv_proj", heads * head_dim, config.hidden_size)
        rows, rotated = torch.arange(len(weight)).view(heads, -1), heads - config.num_kv_heads
        rows[:rotated] = rows[:rotated, config.attention[self.index].rope.element_order(head_dim)]
        return weights.kernels.linear(weight[rows.flatten()], None, LinearKind.PLAIN)

    def load_feed_forward(self, config: ModelConfig, weights: WeightLoader, layer: str) -> Linear:
        gate_up, hidden = {"gate_up_proj": 2 * config.intermediate_size}, config.hidden_size
        return load_mlp(weights, f"{layer}.mlp", gate_up, hidden, config.activation, bias=False)


class Phi3(Llama):
    layer_type = Phi3Layer

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        require_off(raw, "attention_bias", "mlp_bias")
        raw = {**_DEFAULTS, **raw}
        rope = rope_fields(raw)
        if (rope.get("rope_type") or rope.get("type")) in ("su", "yarn"):  # its earlier names
            raw = {**raw, "rope_scaling": {**rope, "rope_type": "longrope"}}
        return read_llama_fields(raw, partial_rope=True).with_one_window(raw)
