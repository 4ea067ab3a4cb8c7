"""Phi-3 and Phi-4: Llama with fused projections, and RoPE that may turn only part of a head."""

from torch import Tensor

from stage.kernels.base import Linear
from stage.layers.rope import rope_fields
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, require_off
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama, LlamaLayer

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
_DEFAULTS |= {"original_max_position_embeddings": 4096}


class Phi3Layer(LlamaLayer):
    mlp_projections = "gate_up_proj", "down_proj"

    def load_qkv(
        self, config: ModelConfig, weights: WeightLoader, name: str, order: Tensor
    ) -> Linear:
        heads = config.num_heads, config.num_kv_heads
        return weights.split_fused_qkv(f"{name}.qkv_proj", heads, order, config.hidden_size)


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
