"""Qwen3 with experts, in all layers or in some."""

from dataclasses import replace

from stage.kernels.base import Routing
from stage.layers.experts import ExpertsConfig
from stage.loading.fields import RawConfig, flag, listed, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama
from stage.models.dense.qwen import Qwen3VL, vl_text_config, with_switched_window


def read_expert_layers(raw: RawConfig, num_layers: int) -> tuple[int, ...]:
    step, dense = size(raw, "decoder_sparse_step", 1), listed(raw, "mlp_only_layers") or ()
    return tuple(i for i in range(step - 1, num_layers, step) if i not in dense)


class Qwen3Moe(Llama):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        config = read_llama_fields(raw).with_one_window(with_switched_window(raw))
        count = size(raw, "num_experts", size(raw, "num_local_experts", 128, least=0), least=0)
        layers = read_expert_layers(raw, config.num_layers)
        if not count:
            return replace(config, qk_norm=True)
        experts = ExpertsConfig(
            count=count,
            width=size(raw, "moe_intermediate_size", 768),
            routing=Routing(size(raw, "num_experts_per_tok", 8), flag(raw, "norm_topk_prob")),
            layers=layers,
        )
        return replace(config, qk_norm=True, experts=experts)


class Qwen3VLMoe(Qwen3VL):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        """The experts' shares are normalised, whatever the config says."""
        defaults = {"num_experts_per_tok": 4, "moe_intermediate_size": 1408}
        return Qwen3Moe.read_config({**defaults, **vl_text_config(raw), "norm_topk_prob": True})
