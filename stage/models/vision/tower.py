"""The transformer over patches that every family's tower is. Each rank holds it whole.

The patches of one token are neighbouring rows, so any run of tokens can be merged by itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from stage.kernels.base import Branch, Linear, LinearKind, Norm
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig
from stage.models.vision.config import Processor, TowerConfig

TOWER, PROJECTOR = "vision.tower", "vision.projector"  # under which their tensors are read


class TowerNames(NamedTuple):
    patches: str
    positions: str
    layers: str
    # These are within a layer.
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    out: str
    mlp: tuple[str, str]


class TowerLayer(NamedTuple):
    before_attention: Norm
    qkv: Linear
    out: Linear
    before_mlp: Norm
    up: Linear
    down: Linear

    def project(self, state: Tensor) -> Tensor:
        return self.qkv(self.before_attention(state))

    def finish(self, state: Tensor, attended: Tensor) -> None:
        """Add both branches to the state, in place."""
        state += self.down(self.up(self.before_mlp(state, add=Branch(self.out(attended)))))


class Tower(ABC):
    names: ClassVar[TowerNames]

    def __init__(self, config: TowerConfig, weights: WeightLoader) -> None:
        self.config, self.kernels, self._weights = config, weights.kernels, weights
        names, hidden, device = self.names, config.hidden, weights.kernels.device
        repeats = [config.repeats] if config.rope_theta else []
        shape = hidden, 3, *repeats, config.patch, config.patch
        self._patches = self.kernels.linear(
            weights.tensor(f"{TOWER}.{names.patches}.weight", *shape).flatten(1),
            weights.tensor(f"{TOWER}.{names.patches}.bias", hidden),
            LinearKind.PLAIN,
        )
        positions = weights.tensor(f"{TOWER}.{names.positions}.weight", config.grid**2, hidden)
        self._positions = weights.keep(positions)
        own = config.normalisation
        self._mean, self._std = torch.tensor([own.mean, own.std]).to(device)[..., None, None]
        self.layers = [self._layer(f"{TOWER}.{names.layers}.{n}") for n in range(config.layers)]

    @staticmethod
    @abstractmethod
    def read_config(raw: RawConfig, processor: Processor, outputs: int) -> TowerConfig:
        """Read the whole config.json, and refuse by name whatever is not implemented."""

    @abstractmethod
    def merge(self, state: Tensor, output: int) -> Tensor:
        """Turn patches into tokens: their embeddings if `output` is 0, or else their deepstack."""

    def embed(self, pixels: Tensor, places: Tensor, sizes: tuple[int, int]) -> Tensor:
        """Embed patches of bytes [3, side, side], each at a row and a column of such a frame."""
        config, last = self.config, self.config.grid - 1
        values = (pixels * config.normalisation.scale - self._mean) / self._std
        values = values[:, :, None].expand(-1, -1, config.repeats, -1, -1).flatten(1)
        y, x = (places[:, axis] * last / max(1, size - 1) for axis, size in enumerate(sizes))

        def along_row(row: Tensor) -> Tensor:
            cells = (row.long() * config.grid + column.long() for column in (x, x.ceil()))
            left, right = (self._positions.index_select(0, each) for each in cells)
            return left.lerp(right, x.frac()[:, None])

        positions = along_row(y).lerp(along_row(y.ceil()), y.frac()[:, None])
        return positions + self._patches(values.to(self.kernels.dtype).contiguous())

    def linear(
        self, names: Sequence[str], outputs: int, inputs: int, kind: LinearKind = LinearKind.PLAIN
    ) -> Linear:
        """Build one layer with a bias, whose outputs are those of the named ones, side by side."""
        each = outputs // len(names)
        parts = dict.fromkeys(names, (each, torch.arange(each)))
        return self._weights.split_by_output(parts, inputs, kind, bias=True)

    def layer_norm(self, name: str, width: int) -> Norm:
        weight, bias = (
            self._weights.tensor(f"{name}.{each}", width) for each in ("weight", "bias")
        )
        return self.kernels.norm(weight, self.config.eps, bias)

    def _layer(self, name: str) -> TowerLayer:
        names, hidden, width = self.names, self.config.hidden, self.config.intermediate
        return TowerLayer(
            self.layer_norm(f"{name}.{names.norms[0]}", hidden),
            self.linear([f"{name}.{each}" for each in names.qkv], 3 * hidden, hidden),
            self.linear([f"{name}.{names.out}"], hidden, hidden),
            self.layer_norm(f"{name}.{names.norms[1]}", hidden),
            self.linear([f"{name}.{names.mlp[0]}"], width, hidden, LinearKind.GELU),
            self.linear([f"{name}.{names.mlp[1]}"], hidden, width),
        )
