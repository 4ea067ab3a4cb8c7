"""The one shape of every model: a prelude, a loop that runs several times, and a coda."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from stage.kernels.base import Attention, Linear
from stage.layers.weight_loader import WeightLoader
from stage.models.config import ModelConfig

Gate = Callable[[Tensor], Tensor]  # from states to the chance that each leaves the loop now


class Model(ABC):
    """A token's state between operations is one float32 row. A dense model has one loop.

    Each part gets an `attention` that knows its rows' positions and loops, if it has KV layers.
    """

    is_looped: ClassVar[bool] = False
    has_gate: ClassVar[bool] = False

    lm_head: Linear  # from what `coda` returns
    gate: Gate | None = None

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        self.config = config
        self.kernels = weights.kernels

    @staticmethod
    def state_width(config: ModelConfig) -> int:
        return config.hidden_size

    @staticmethod
    @abstractmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        """Read config.json, and refuse by name whatever the family does not implement."""

    @abstractmethod
    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor: ...

    @abstractmethod
    def loop(self, state: Tensor, attention: Attention) -> Tensor: ...

    @abstractmethod
    def coda(self, state: Tensor, attention: Attention | None) -> Tensor: ...

    def cos_sin_cache(self, positions: int) -> Tensor:
        """The RoPE table of `KVPool`."""
        head_dim = self.config.head_dim
        frequencies = 1 / self.config.rope_theta ** (torch.arange(0, head_dim, 2) / head_dim)
        if self.config.rope_llama3:  # slow rotations are slowed further, and fast ones kept
            factor, low, high, trained = self.config.rope_llama3
            kept = ((trained * frequencies / math.tau - low) / (high - low)).clamp(0, 1)
            frequencies *= kept + (1 - kept) / factor
        angles = torch.outer(torch.arange(positions), frequencies)
        return torch.stack([angles.cos(), angles.sin()], dim=1).to(self.kernels.device)


def linear_gate(weight: Tensor, bias: float, device: torch.device) -> Gate:
    weight = weight.to(device, torch.float32)
    return lambda state: torch.sigmoid((state * weight).sum(dim=1) + bias)


def random_gate(width: int, device: torch.device) -> Gate:
    """Untrained, and the same on every worker. It gives a scheduler varied exits to work on."""
    weight = torch.randn(width, generator=torch.Generator().manual_seed(0))
    return linear_gate(weight / width**0.5, 0, device)
