"""Recurrent layers, which keep a state of one size in place of KV: Gated DeltaNet and Mamba-2.

Ranks share out the key heads, each of which comes with its value heads. `kernels/states.py` has
the arithmetic.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stage.kernels.base import Attention, LinearKind
from stage.kernels.states import RecurrentShape, RecurrentSpec
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import invalid

Outputs = dict[str, tuple[int, Tensor]]  # of each stored weight: its rows, and this rank's of them


@dataclass(frozen=True)
class RecurrentConfig:
    shape: RecurrentShape
    layers: tuple[int, ...]
    hidden: int
    eps: float
    has_bias: bool = False  # on the two projections
    has_conv_bias: bool = False

    def check_heads(self, name: str) -> None:
        """Refuse value heads, whose key in the config has this name, that form no equal groups."""
        if self.shape.value_heads % self.shape.key_heads:
            raise invalid(name, self.shape.value_heads, f"a multiple of {self.shape.key_heads}")


class _RecurrentLayer:
    """`projected` gives the rows of the channels and then of the gates, and `rates` the rest."""

    def __init__(
        self,
        weights: WeightLoader,
        name: str,
        config: RecurrentConfig,
        index: int,
        projected: Outputs,
        rates: Outputs,
        spec: RecurrentSpec,
    ) -> None:
        hidden, bias, width = config.hidden, config.has_bias, config.shape.head_width
        self._project = weights.split_by_output(projected, hidden, LinearKind.PLAIN, bias)
        self._rates = weights.split_by_output(rates, hidden, LinearKind.PLAIN, bias)
        inputs = config.shape.key_heads * width
        self._out_proj = weights.split_by_input(f"{name}.out_proj", hidden, inputs, bias)
        self._layer, self._spec = config.layers.index(index), spec

    def __call__(self, x: Tensor, attention: Attention) -> Tensor:
        mixed = attention.recur(self._project(x), self._rates(x), self._layer, self._spec)
        return self._out_proj(mixed)


class GatedDeltaNet(_RecurrentLayer):
    def __init__(
        self, weights: WeightLoader, name: str, config: RecurrentConfig, index: int, is_fused: bool
    ) -> None:
        """With `is_fused`, two weights hold all projections, a key head at a time."""
        shape, rows = config.shape, _Rows(weights, config.shape)
        keys, values, heads = shape.key_dim, shape.head_width, shape.value_heads
        channels = rows.own(*rows.in_blocks(keys, keys, values))
        if is_fused:
            *qkv, z = rows.by_key_head(keys, keys, values, values)
            b, a = rows.by_key_head(*[heads // shape.key_heads] * 2)
            own = torch.cat([rows.own(*qkv), rows.own(z)])
            projected = {f"{name}.in_proj_qkvz": (shape.channels + z.numel(), own)}
            rates = {f"{name}.in_proj_ba": (2 * heads, torch.cat([rows.own(a), rows.own(b)]))}
        else:
            projected = {
                f"{name}.in_proj_qkv": (shape.channels, channels),
                f"{name}.in_proj_z": (heads * shape.value_dim, rows.values),
            }
            rates = {f"{name}.in_proj_{each}": (heads, rows.heads) for each in "ab"}
        norm = weights.keep(
            weights.tensor(f"{name}.norm.weight", shape.value_dim).repeat(len(rows.heads))
        )
        spec = _load_spec(weights, name, config, channels, norm.new_zeros(len(rows.heads)), norm)
        super().__init__(weights, name, config, index, projected, rates, spec)


class Mamba2(_RecurrentLayer):
    """Mamba's x, B and C are v, k and q, and its groups are the key heads."""

    def __init__(
        self, weights: WeightLoader, name: str, config: RecurrentConfig, index: int
    ) -> None:
        shape, rows = config.shape, _Rows(weights, config.shape)
        width, heads = shape.value_heads * shape.value_dim, shape.value_heads
        channels = rows.own(*reversed(rows.in_blocks(shape.head_width, *[shape.key_dim] * 2)))
        total, stored = width + shape.channels + heads, f"{name}.in_proj"
        projected = {stored: (total, torch.cat([width + channels, rows.values]))}
        rates = {stored: (total, total - heads + rows.heads)}
        skip = weights.vector(f"{name}.D", heads, rows.heads)
        norm = weights.vector(f"{name}.norm.weight", width, rows.values)
        spec = _load_spec(weights, name, config, channels, skip, norm)
        super().__init__(weights, name, config, index, projected, rates, spec)


class _Rows:
    """This class finds the rows of a stored weight, as tensors with a row for each key head."""

    def __init__(self, weights: WeightLoader, shape: RecurrentShape) -> None:
        self._count, own = shape.key_heads, weights.ranks.partition.of(shape.key_heads)
        self._own = slice(own.start, own.stop)
        self.heads = self.own(*self.in_blocks(shape.value_heads // shape.key_heads))
        self.values = self.own(*self.in_blocks(shape.head_width))

    def in_blocks(self, *widths: int) -> list[Tensor]:
        """Find parts that are stored one after the other, each for all key heads."""
        blocks = torch.arange(self._count * sum(widths)).split([self._count * n for n in widths])
        return [block.view(self._count, -1) for block in blocks]

    def by_key_head(self, *widths: int) -> list[Tensor]:
        """Find parts that are stored side by side for each key head."""
        rows = torch.arange(self._count * sum(widths)).view(self._count, -1)
        return list(rows.split_with_sizes(widths, dim=1))

    def own(self, *parts: Tensor) -> Tensor:
        """Return this rank's rows of these parts, a key head at a time."""
        return torch.cat(parts, dim=1)[self._own].flatten()


def _load_spec(
    weights: WeightLoader,
    name: str,
    config: RecurrentConfig,
    channels: Tensor,
    skip: Tensor,
    norm: Tensor,
) -> RecurrentSpec:
    shape, heads = config.shape, _Rows(weights, config.shape).heads
    taps = weights.tensor(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)[channels, 0]
    taps = weights.keep(taps.T)
    bias = taps.new_zeros(len(channels))
    if config.has_conv_bias:
        bias = weights.vector(f"{name}.conv1d.bias", shape.channels, channels)
    rates = weights.keep(-weights.tensor(f"{name}.A_log", shape.value_heads)[heads].float().exp())
    step_bias = weights.vector(f"{name}.dt_bias", shape.value_heads, heads)
    return RecurrentSpec(taps, bias, rates, step_bias, skip, norm, config.eps)
