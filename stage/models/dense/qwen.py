"""Qwen: Llama with biases on q, k and v (2), or with a norm on the heads of q and k (3)."""

from dataclasses import replace

from stage.layers.attention import SLIDING
from stage.loading.fields import RawConfig, flag, invalid, listed, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama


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
