"""Qwen: Llama with biases on q, k and v (2), or with a norm on the heads of q and k (3)."""

from dataclasses import replace

from stage.layers.attention import SLIDING
from stage.loading.fields import RawConfig, flag, invalid, listed, size
from stage.models.base import text_config, text_weight_name
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama
from stage.models.vision.qwen import Qwen3VLTower


def read_qwen_fields(raw: RawConfig, loops: int = 1) -> ModelConfig:
    """Read Llama's fields, and a window that by default only the later layers have."""
    config, raw = read_llama_fields(raw, loops), with_switched_window(raw)
    first = size(raw, "max_window_layers", 28, least=0)
    has_window = raw["sliding_window"] is not None
    if SLIDING in (listed(raw, "layer_types") or ()) and not flag(raw, "use_sliding_window"):
        raise invalid("use_sliding_window", False, f"true, since layer_types has {SLIDING}")
    return config.with_windows(raw, [has_window and i >= first for i in range(config.num_layers)])


def with_switched_window(raw: RawConfig) -> RawConfig:
    window = raw.get("sliding_window", 4096) if flag(raw, "use_sliding_window") else None
    return {**raw, "sliding_window": window}


class Qwen2(Llama):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return replace(read_qwen_fields(raw), qkv_bias=True, out_bias=False)


class Qwen3(Llama):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return replace(read_qwen_fields(raw), qk_norm=True)


def vl_text_config(raw: RawConfig) -> RawConfig:
    """Return the config of Qwen3-VL's text model, which has no windows."""
    text = {"rope_theta": 500000, "max_position_embeddings": 128000, **text_config(raw, False)}
    return text | {"use_sliding_window": False, "layer_types": None}


class Qwen3VL(Llama):
    tower_type = Qwen3VLTower
    weight_name = staticmethod(text_weight_name)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return Qwen3.read_config({"head_dim": 128, **vl_text_config(raw)})
