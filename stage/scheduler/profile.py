"""All that a scheduler knows of its model and its memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stage.api import Costs, LoopLimits
from stage.cache.groups import CacheGroups
from stage.scheduler.batching.cost_model import SMALL_MODEL


class TowerProfile(NamedTuple):
    steps: int = 0  # that each token of a frame goes through; all finish one before the next
    piece_tokens: int = 0  # the most that take a step together
    sees_ahead: bool = False  # in the language model, a frame's tokens attend to all of the frame


@dataclass(frozen=True)
class EngineProfile:
    pages: int
    max_model_len: int
    limits: LoopLimits
    groups: CacheGroups = field(default_factory=CacheGroups)
    costs: Costs = SMALL_MODEL  # a guess, until batches have been timed
    step_s: float = 0  # that a lone stream's token took in the warm-up, or 0 if there was none
    short_context: int = 0  # the length past which LongRoPE changes its factors, if they can change
    page_bytes: int = 2**20  # on all ranks together
    host_pages: int = 0  # that host memory caches
    tower: TowerProfile = field(default_factory=TowerProfile)
