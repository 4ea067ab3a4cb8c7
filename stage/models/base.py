"""The one shape of every model: a prelude, a loop that runs several times, and a coda."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stage.kernels.base import Attention
from stage.models.config import ModelConfig
from stage.models.weights import Weights


class Model(ABC):
    """A token's state between operations is one float32 row. A dense model has one loop."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        self.kernels = weights.kernels

    @staticmethod
    @abstractmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        """Read config.json, and refuse by name whatever the family does not implement."""

    @abstractmethod
    def prelude(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        """Run the shared layers once. `attention` knows which loop each row is in."""

    @abstractmethod
    def coda(self, state: Tensor) -> Tensor:
        """Logits."""

    def rotation(self, positions: int) -> Tensor:
        """The RoPE table of `KVPool`."""
        head_dim = self.config.head_dim
        frequencies = 1 / self.config.rope_theta ** (torch.arange(0, head_dim, 2) / head_dim)
        angles = torch.outer(torch.arange(positions), frequencies)
        return torch.stack([angles.cos(), angles.sin()], dim=1)
