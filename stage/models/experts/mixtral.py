"""Mixtral: Mistral with experts."""

from dataclasses import replace

from stage.kernels.base import Linear, Routing
from stage.layers.experts import ExpertsConfig, load_experts
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama, LlamaLayer


class MixtralLayer(LlamaLayer):
    def load_feed_forward(self, config: ModelConfig, weights: WeightLoader, layer: str) -> Linear:
        assert config.experts is not None
        if not weights.has_matrix(f"{layer}.block_sparse_moe.gate"):  # as transformers 5 holds it
            return super().load_feed_forward(config, weights, layer)
        name, projections = f"{layer}.block_sparse_moe", ("w1", "w3", "w2")
        return load_experts(
            weights, name, config.experts, config.hidden_size, config.activation, projections
        )


class Mixtral(Llama):
    layer_type = MixtralLayer

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        raw = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, **raw}
        config = read_llama_fields(raw).with_one_window(raw)
        experts = ExpertsConfig(
            count=size(raw, "num_experts", size(raw, "num_local_experts", 8)),
            width=config.intermediate_size,
            routing=Routing(size(raw, "num_experts_per_tok", 2), is_normalised=True),
            layers=tuple(range(config.num_layers)),
        )
        return replace(config, experts=experts)
