"""The structure of every model: a prelude, a loop that runs several times, and a coda."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from stage.kernels.base import Attention, Linear
from stage.layers.draft_layer import DraftLayer, DraftNames
from stage.layers.exit_gate import Gate
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, require, section
from stage.models.config import ModelConfig, stored_dtype
from stage.models.vision.tower import PROJECTOR, TOWER, Tower

_ROPE_TABLES = "rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"
_TOWERS = re.compile(r"^(model\.)?(vision_tower(\.vision_model)?|vision_model|visual)(?=\.)")
_PROJECTORS = re.compile(r"^(model\.)?(multi_modal_projector|mm_projector|connector)(?=\.)")


class Model(ABC):
    """A model runs a prelude, loops and a coda over token states, each of which is a float32 row.

    A dense model has one loop. Each part that has KV layers gets an `attention`, which knows the
    position and the depth of every row.
    """

    is_looped: ClassVar[bool] = False
    has_gate: ClassVar[bool] = False
    overflows_float16: ClassVar[bool] = False  # with its published weights
    tower_type: ClassVar[type[Tower] | None] = None

    lm_head: Linear  # turns the coda's output into logits
    gate: Gate | None = None
    draft_layer: DraftLayer | None = None
    tower: Tower | None = None
    deepstack: Sequence[Tensor] = ()  # what the runner has for each row, after the first layers

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        self.config = config
        self.kernels, self.ranks = weights.kernels, weights.ranks

    @staticmethod
    def state_width(config: ModelConfig) -> int:
        return config.hidden_size

    @staticmethod
    @abstractmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        """Read config.json, and refuse by name whatever the family does not implement."""

    @staticmethod
    def weight_name(stored: str) -> str | None:
        """Return the name by which the family reads a stored tensor, or None to skip it."""
        return None if stored.endswith(_ROPE_TABLES) else stored

    @staticmethod
    def draft_names(config: ModelConfig) -> DraftNames | None:
        """Return where a checkpoint may have a draft layer, if the family can run one."""
        return None

    @abstractmethod
    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor: ...

    @abstractmethod
    def loop(self, state: Tensor, attention: Attention) -> Tensor: ...

    @abstractmethod
    def coda(self, state: Tensor, attention: Attention | None) -> Tensor: ...

    def cos_sin_cache(self, positions: int, is_short: bool) -> Tensor:
        tables = [
            rope.table(positions, self.config.head_dim, is_short) for rope in self.config.ropes
        ]
        return torch.stack(tables).to(self.kernels.device)


def text_config(raw: RawConfig, is_tied: bool = True) -> RawConfig:
    """Return the config of the text model inside one that sees images. `is_tied` is a default."""
    require(raw, "is_causal", True)
    text, tie = section(raw, "text_config"), "tie_word_embeddings"
    return {**text, "dtype": stored_dtype(raw), tie: raw.get(tie, text.get(tie, is_tied))}


def text_weight_name(stored: str) -> str | None:
    """Return a tensor's name within such a text model, or within its tower or its projector."""
    name = _PROJECTORS.sub(PROJECTOR, _TOWERS.sub(TOWER, stored))
    return Model.weight_name(re.sub(r"(language|text)_model\.", "", name, count=1))
