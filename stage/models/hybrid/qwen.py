"""Qwen3-Next, Qwen3.5 and 3.6: Gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import replace

import torch
from torch import Tensor

from stage.kernels.base import Attention, Branch, Linear, LinearKind, Routing
from stage.kernels.states import RecurrentShape
from stage.layers.attention import FULL
from stage.layers.draft_layer import DraftNames
from stage.layers.experts import ExpertsConfig
from stage.layers.recurrent import GatedDeltaNet, RecurrentConfig
from stage.layers.weight_loader import WeightLoader
from stage.loading import fields
from stage.loading.fields import RawConfig, size
from stage.models.base import text_config, text_weight_name
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama, LlamaLayer
from stage.models.experts.qwen import read_expert_layers
from stage.models.vision.qwen import Qwen35Tower

_LINEAR = "linear_attention"
_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}
_DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "norm_topk_prob": True}
_DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DRAFT_NAMES = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"


class Qwen35Layer(LlamaLayer):
    fuses_projections = False

    def load_attention(self, config: ModelConfig, weights: WeightLoader, name: str) -> None:
        self._recurrent = None
        if (own := config.recurrent) and self.index in own.layers:
            name = name.replace("self_attn", "linear_attn")
            self._recurrent = GatedDeltaNet(weights, name, own, self.index, self.fuses_projections)
        else:
            super().load_attention(config, weights, name)

    def load_qkv(
        self, config: ModelConfig, weights: WeightLoader, name: str, order: Tensor
    ) -> Linear:
        """Each head of `q_proj` has its query, and then the gates of its output."""
        dim, hidden, bias, ranks = len(order), config.hidden_size, config.qkv_bias, weights.ranks
        q_rows, kv_rows = 2 * config.num_heads * dim, config.num_kv_heads * dim
        own = ranks.head_rows([config.num_heads], 2 * dim).view(-1, 2 * dim)
        gates = {f"{name}.q_proj": (q_rows, own[:, dim:].flatten())}
        self._gates = weights.split_by_output(gates, hidden, LinearKind.PLAIN, bias)
        self._gate = weights.kernels.sigmoid_gate
        outputs = {
            f"{name}.q_proj": (q_rows, own[:, order].flatten()),
            f"{name}.k_proj": (kv_rows, ranks.own_heads(config.num_kv_heads, order)),
            f"{name}.v_proj": (kv_rows, ranks.own_heads(config.num_kv_heads, torch.arange(dim))),
        }
        return weights.split_by_output(outputs, hidden, LinearKind.PLAIN, bias)

    def attend(self, x: Tensor, attention: Attention) -> Branch:
        if self._recurrent:
            return Branch(self._recurrent(x, attention))
        attended = attention(self.qkv_proj(x), self.kv_layer, self.spec)
        return Branch(self.o_proj(self._gate(attended, self._gates(x))))


class Qwen3NextLayer(Qwen35Layer):
    fuses_projections = True


def _read_layers(raw: RawConfig) -> ModelConfig:
    fields.require(raw, "attn_output_gate", True)
    for name in ("hidden_act", "output_gate_type"):  # the convolution and the gates have these too
        fields.require(raw, name, "swish" if raw.get(name) == "swish" else "silu")
    fields.require_off(raw, "mtp_use_dedicated_embeddings")
    config, period = (
        read_llama_fields(raw, partial_rope=True),
        size(raw, "full_attention_interval", 4),
    )
    usual = [_LINEAR if (index + 1) % period else FULL for index in range(config.num_layers)]
    kinds = fields.for_each_layer(raw, "layer_types", usual, (_LINEAR, FULL))
    shape = RecurrentShape(
        key_heads=size(raw, "linear_num_key_heads"),
        value_heads=size(raw, "linear_num_value_heads"),
        key_dim=size(raw, "linear_key_head_dim"),
        value_dim=size(raw, "linear_value_head_dim"),
        taps=size(raw, "linear_conv_kernel_dim", 4, least=2),
        is_delta=True,
    )
    linear, full = (tuple(i for i, k in enumerate(kinds) if k == kind) for kind in (_LINEAR, FULL))
    recurrent = RecurrentConfig(shape, linear, config.hidden_size, config.eps)
    recurrent.check_heads("linear_num_value_heads")
    config = replace(config, qk_norm=True, norm_offset=1, mlp_bias=False)
    return config.with_recurrent(recurrent, full, "layer_types")


def _with_experts(config: ModelConfig, raw: RawConfig, layers: tuple[int, ...]) -> ModelConfig:
    experts = ExpertsConfig(
        count=size(raw, "num_experts"),
        width=size(raw, "moe_intermediate_size", 512),
        routing=Routing(size(raw, "num_experts_per_tok"), fields.flag(raw, "norm_topk_prob")),
        layers=layers,
        shared_width=size(raw, "shared_expert_intermediate_size", 512),
        is_shared_gated=True,
    )
    return replace(config, experts=experts)


class Qwen35Text(Llama):
    layer_type = Qwen35Layer
    weight_name = staticmethod(text_weight_name)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return _read_layers({**_DEFAULTS, "num_key_value_heads": 4, **raw})

    @staticmethod
    def draft_names(config: ModelConfig) -> DraftNames:
        return DraftNames._make(f"mtp.{name}" for name in _DRAFT_NAMES)

    def load_last_layer(self, weights: WeightLoader) -> LlamaLayer:
        return self.layer_type(self.config, weights, self.config.num_layers, "mtp.layers.0")


class Qwen35MoeText(Qwen35Text):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        """Every layer has experts, whose shares are normalised, whatever the config says."""
        raw = {**_DEFAULTS, "num_key_value_heads": 2, "num_experts_per_tok": 8, **raw}
        config = _read_layers(raw := raw | {"intermediate_size": 1, "norm_topk_prob": True})
        return _with_experts(config, raw, tuple(range(config.num_layers)))


class Qwen3Next(Qwen35Text):
    layer_type = Qwen3NextLayer

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        raw = {**_DEFAULTS, "num_key_value_heads": 2, "num_experts_per_tok": 10, **raw}
        config = _read_layers(raw)
        layers = read_expert_layers(raw, config.num_layers)
        return _with_experts(config, raw, layers) if raw.get("num_experts") != 0 else config


class Qwen35(Qwen35Text):
    tower_type = Qwen35Tower

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return Qwen35Text.read_config(text_config(raw, is_tied=False))


class Qwen35Moe(Qwen35):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return Qwen35MoeText.read_config(text_config(raw, is_tied=False))
