"""MiniMax M2: experts that a sigmoid chooses, and norms over all heads of q and of k together."""

from dataclasses import replace

import torch
from torch import Tensor

from stage.kernels.base import Linear, Routing
from stage.layers.experts import ExpertsConfig
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, require, require_off, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama
from stage.models.experts.mixtral import MixtralLayer

_DEFAULTS = {"rope_theta": 5e6, "max_position_embeddings": 196608, "head_dim": 128}
_REQUIRED = {"use_qk_norm": True, "qk_norm_type": "per_layer"}
_REQUIRED |= {"use_routing_bias": True, "scoring_func": "sigmoid"}


class MiniMaxLayer(MixtralLayer):
    def load_qkv(
        self, config: ModelConfig, weights: WeightLoader, name: str, order: Tensor
    ) -> Linear:
        qkv_proj, ranks = super().load_qkv(config, weights, name, order), weights.ranks
        q_weight, k_weight = (
            weights.tensor(f"{name}.{norm}.weight", heads * len(order))[
                ranks.own_heads(heads, order)
            ]
            for norm, heads in [("q_norm", config.num_heads), ("k_norm", config.num_kv_heads)]
        )
        q_norm, k_norm = (ranks.norm_across(each, config.eps) for each in (q_weight, k_weight))
        widths = [len(q_weight), len(k_weight), len(k_weight)]

        def normalised(x: Tensor) -> Tensor:
            q, k, v = qkv_proj(x).split_with_sizes(widths, dim=1)
            return torch.cat([q_norm(q), k_norm(k), v], dim=1)

        return normalised


class MiniMaxM2(Llama):
    layer_type = MiniMaxLayer

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        require_off(raw, "shared_intermediate_size", "sliding_window")
        for name, value in _REQUIRED.items():
            require(raw, name, value)
        raw = {**_DEFAULTS, **raw}
        head_dim = size(raw, "head_dim")
        raw = {"partial_rotary_factor": size(raw, "rotary_dim", head_dim) / head_dim, **raw}
        config = read_llama_fields(raw, partial_rope=True).without_windows(raw)
        require(raw, "attn_type_list", [1] * config.num_layers)  # 0 is linear attention
        experts = ExpertsConfig(
            count=size(raw, "num_experts", size(raw, "num_local_experts", 256)),
            width=config.intermediate_size,
            routing=Routing(
                size(raw, "num_experts_per_tok", 8), is_normalised=True, is_sigmoid=True
            ),
            layers=tuple(range(config.num_layers)),
            bias_name="e_score_correction_bias",
        )
        return replace(config, experts=experts)
