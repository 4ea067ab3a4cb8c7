"""Qwen: Llama with biases on q, k and v (2), a norm on their heads (3), and experts (3 MoE)."""

from dataclasses import replace

from stage.kernels.base import Routing
from stage.layers.attention import SLIDING
from stage.layers.mlp import ExpertsConfig
from stage.loading.fields import RawConfig, flag, invalid, listed, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.llama import Llama


def read_qwen_fields(raw: RawConfig, loops: int = 1) -> ModelConfig:
    """Read Llama's fields, and a window that by default only the later layers have."""
    config, raw = read_llama_fields(raw, loops), _with_switched_window(raw)
    first = size(raw, "max_window_layers", 28, least=0)
    has_window = raw["sliding_window"] is not None
    if SLIDING in (listed(raw, "layer_types") or ()) and not flag(raw, "use_sliding_window"):
        raise invalid("use_sliding_window", False, f"true, since layer_types has {SLIDING}")
    return config.with_windows(raw, [has_window and i >= first for i in range(config.num_layers)])


def _with_switched_window(raw: RawConfig) -> RawConfig:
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


class Qwen3Moe(Llama):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        config = read_llama_fields(raw).with_one_window(_with_switched_window(raw))
        count = size(raw, "num_experts", size(raw, "num_local_experts", 128, least=0), least=0)
        step, dense = size(raw, "decoder_sparse_step", 1), listed(raw, "mlp_only_layers") or ()
        experts = ExpertsConfig(
            count=count,
            width=size(raw, "moe_intermediate_size", 768),
            routing=Routing(size(raw, "num_experts_per_tok", 8), flag(raw, "norm_topk_prob")),
            layers=tuple(i for i in range(step - 1, config.num_layers, step) if i not in dense),
        )
        return replace(config, qk_norm=True, experts=experts if count else None)
