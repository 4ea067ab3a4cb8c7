"""Nemotron-H: each block is one branch, of Mamba-2, attention without RoPE, an MLP or experts."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stage.kernels.base import Attention, Branch, LinearKind, Norm
from stage.kernels.states import RecurrentShape
from stage.layers.attention import FULL
from stage.layers.draft_layer import DraftLayer, DraftNames
from stage.layers.experts import ExpertsConfig, load_experts
from stage.layers.mlp import load_mlp
from stage.layers.recurrent import Mamba2, RecurrentConfig
from stage.layers.rope import NO_ROPE
from stage.layers.weight_loader import WeightLoader
from stage.loading import fields
from stage.loading.fields import RawConfig, flag, size
from stage.models.base import Model
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import load_separate_qkv
from stage.models.experts.deepseek import read_routing

Mixer = Callable[[Tensor, Any], Tensor]  # which takes the attention too, if it needs that

_LETTERS = {"linear_attention": "M", "mamba": "M", FULL: "*", "attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 4096}
_DEFAULTS |= {"use_conv_bias": True, "num_experts_per_tok": 2}
_OLD_NAMES = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
_OLD_NAMES |= {"mamba_conv_bias": "use_conv_bias", "mamba_dt_limit": "time_step_limit"}
_NOT_READ = dict.fromkeys(
    ["rope_parameters", "rope_scaling", "partial_rotary_factor", "hidden_act"]
)
_PROJECTIONS = "up_proj", "down_proj"
_NO_LIMIT = 1e30


@dataclass(frozen=True)
class NemotronConfig(ModelConfig):
    blocks: str = ""  # a letter for each
    draft_blocks: str = ""


def _load_block(
    config: ModelConfig, weights: WeightLoader, name: str, index: int, letter: str
) -> tuple[Norm, Mixer]:
    hidden, kind = config.hidden_size, config.activation
    norm, name = weights.norm(f"{name}.norm", hidden, config.eps), f"{name}.mixer"
    if letter == "M" and config.recurrent:
        return norm, Mamba2(weights, name, config.recurrent, index)
    if letter == "*":
        qkv_proj = load_separate_qkv(config, weights, name, torch.arange(config.head_dim))
        attended = config.num_heads * config.head_dim
        o_proj = weights.split_by_input(f"{name}.o_proj", hidden, attended)
        own = config.attention_index(index)
        layer, spec = config.cache_groups.places[own].layer, config.attention_spec(own)
        return norm, lambda x, attention: o_proj(attention(qkv_proj(x), layer, spec))
    if letter == "E" and config.experts:
        mlp = load_experts(weights, name, config.experts, hidden, kind, _PROJECTIONS)
    else:
        width = config.intermediate_size
        mlp = load_mlp(weights, name, width, hidden, kind, _PROJECTIONS, config.mlp_bias)
    return norm, lambda x, _: mlp(x)


class _DraftBlocks:
    """The two blocks for drafts, which make up an ordinary layer."""

    def __init__(self, config: NemotronConfig, weights: WeightLoader) -> None:
        (self.before_attention, self._attend), (self.before_mlp, self._mlp) = (
            _load_block(config, weights, f"mtp.layers.{index}", config.num_layers, letter)
            for index, letter in enumerate(config.draft_blocks)
        )

    def attend(self, x: Tensor, attention: Attention) -> Branch:
        return Branch(self._attend(x, attention))

    def mlp(self, x: Tensor) -> Branch:
        return Branch(self._mlp(x, None))


class NemotronH(Model):
    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        assert isinstance(config, NemotronConfig)
        hidden = config.hidden_size
        self.embed_tokens, self.lm_head = weights.embedding_and_head(
            "model.embeddings", config.vocab_size, hidden, is_tied=False
        )
        self._blocks = [
            _load_block(config, weights, f"model.layers.{index}", index, letter)
            for index, letter in enumerate(config.blocks)
        ]
        self._norm = weights.norm("model.norm_f", hidden, config.eps)
        if config.has_draft_layer and (names := self.draft_names(config)):
            layer = _DraftBlocks(config, weights)
            self.draft_layer = DraftLayer(weights, names, layer, hidden, config.eps, 0)

    @staticmethod
    def weight_name(stored: str) -> str | None:
        return re.sub(r"^backbone\.", "model.", stored)

    @staticmethod
    def draft_names(config: ModelConfig) -> DraftNames | None:
        assert isinstance(config, NemotronConfig)
        if config.draft_blocks not in ("*-", "*E" if config.experts else None):
            return None
        names = "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"
        return DraftNames._make(f"mtp.layers.{name}" for name in names)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        raw = {
            **_DEFAULTS,
            **raw,
            **{new: raw[old] for old, new in _OLD_NAMES.items() if old in raw},
        }
        fields.require(raw, "mlp_hidden_act", "relu2")
        fields.require(raw, "mamba_hidden_act", "silu")
        fields.require_off(raw, "sliding_window", "tie_word_embeddings", "attention_bias")
        _check_no_step_limit(raw)
        name, blocks = _read_blocks(
            raw, "layer_types", "layers_block_type", "hybrid_override_pattern"
        )
        own = {
            "num_hidden_layers": len(blocks),
            "rms_norm_eps": raw.get("layer_norm_epsilon", 1e-5),
        }
        config = read_llama_fields({**raw, **_NOT_READ, **own})
        attention = tuple(replace(each, rope=NO_ROPE) for each in config.attention)
        config = replace(config, attention=attention, activation=LinearKind.SQUARED_RELU)
        mamba, attending, mixtures = (
            tuple(index for index, letter in enumerate(blocks) if letter == kind) for kind in "M*E"
        )
        config = config.with_recurrent(_read_mamba(raw, config, mamba), attending, name)
        config = replace(config, experts=_read_experts(raw, mixtures) if mixtures else None)
        raw = {"mtp_hybrid_override_pattern": "*E", **raw}
        _, drafts = _read_blocks(raw, "mtp_layers_block_type", "mtp_hybrid_override_pattern")
        return NemotronConfig(**vars(config), blocks=blocks, draft_blocks=drafts)

    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor:
        return self.embed_tokens.lookup(tokens)

    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        branch = None
        for norm, mixer in self._blocks:
            branch = Branch(mixer(norm(state, add=branch), attention))
        return self._norm(state, add=branch).float()

    def coda(self, state: Tensor, attention: Attention | None) -> Tensor:
        return state.to(self.kernels.dtype)


def _read_blocks(raw: RawConfig, *names: str) -> tuple[str, str]:
    """Return the first of these keys that is given, and its blocks as letters."""
    name = next((name for name in names if raw.get(name) is not None), names[-1])
    given = raw.get(name) if isinstance(raw.get(name), str) else fields.listed(raw, name)
    letters = [_LETTERS.get(str(each), str(each)) for each in given or ()]
    if not letters or not set(letters) <= set(_LETTERS.values()):
        raise fields.invalid(name, given, "blocks of Mamba, attention, MLPs and experts")
    return name, "".join(letters)


def _check_no_step_limit(raw: RawConfig) -> None:
    """Refuse a limit, which transformers would apply to prompts but not to generated tokens."""
    low, high, *_ = fields.listed(raw, "time_step_limit", 2) or (0, math.inf)
    is_huge = isinstance(high, int | float) and high >= _NO_LIMIT
    if low != 0 or not (is_huge or high == {"__float__": "Infinity"}):
        raise fields.unsupported("time_step_limit", raw["time_step_limit"])


def _read_mamba(raw: RawConfig, config: ModelConfig, layers: tuple[int, ...]) -> RecurrentConfig:
    shape = RecurrentShape(
        key_heads=size(raw, "n_groups", 8),
        value_heads=size(raw, "mamba_num_heads", 128),
        key_dim=size(raw, "ssm_state_size", 128),
        value_dim=size(raw, "mamba_head_dim", 64),
        taps=size(raw, "conv_kernel", 4, least=2),
        is_delta=False,
    )
    biases = flag(raw, "use_bias"), flag(raw, "use_conv_bias")
    mamba = RecurrentConfig(shape, layers, config.hidden_size, config.eps, *biases)
    mamba.check_heads("mamba_num_heads")
    return mamba


def _read_experts(raw: RawConfig, layers: tuple[int, ...]) -> ExpertsConfig:
    fields.require_off(raw, "mlp_bias")
    fields.require(raw, "n_shared_experts", 1)
    return ExpertsConfig(
        count=size(raw, "n_routed_experts", 8),
        width=size(raw, "moe_intermediate_size"),
        routing=read_routing(raw),
        layers=layers,
        shared_width=size(raw, "moe_shared_expert_intermediate_size"),
        bias_name="gate.e_score_correction_bias",
        latent_width=size(raw, "moe_latent_size", 0, least=0),
    )
