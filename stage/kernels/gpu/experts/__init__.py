"""A mixture of experts, with every choice made on the device, so that a graph can hold it.

A *pair* is a row with one of its experts. The pairs are sorted by expert, both matmuls run over
them in that order, and each row then adds up the outputs of its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, _grouped_mm

from stage.kernels.adapters import PairDeltas
from stage.kernels.base import LinearKind, Routing
from stage.kernels.gpu import rowwise
from stage.kernels.gpu.experts import matmul, routing
from stage.kernels.gpu.experts.routing import Pairs
from stage.kernels.gpu.jit import LaunchContext, cdiv
from stage.kernels.gpu.linear.matmul import LARGE_TILE, MatmulTile, low_bit_tiles
from stage.kernels.gpu.linear.weights import DeviceWeight

GROUPED_MM = "torch._grouped_mm"

# The most pairs that an expert gets on average, in each class that is tuned by itself. Routing is
# skewed, so a class's tiles take twice as many.
_PAIR_LIMITS = 8, 32
_PLAIN_TILES = (
    MatmulTile(16, 32, 256, stages=4),
    MatmulTile(16, 64, 128, stages=4),
    MatmulTile(16, 128, 128, stages=3),
    MatmulTile(64, 64, 128, stages=4),
    MatmulTile(64, 128, 128, stages=3),
    MatmulTile(128, 128, 128, stages=3, warps=8),
)
# What `_grouped_mm` demands of its fast path. Its fallback reads the sizes on the host.
_GROUPED_MAJORS, _SIDE_MULTIPLE, _MAX_GROUPS = (9, 10), 8, 1023


@dataclass(frozen=True, eq=False)
class Experts:
    context: LaunchContext
    count: int
    gate_up: DeviceWeight  # each expert's is [2 * width, hidden], or [width, hidden] with no gate
    down: DeviceWeight  # and [hidden, width]
    routing: Routing
    activation: LinearKind
    biases: tuple[Tensor, Tensor] | None  # of the two matmuls, each [experts, outputs]
    deltas: tuple[PairDeltas, PairDeltas] | None = None

    @property
    def row_limits(self) -> tuple[int, ...]:
        return tuple(
            max(2 * pairs, cdiv(pairs * self.count, self.routing.top_k)) for pairs in _PAIR_LIMITS
        )

    def operation(self, rows: int) -> str:
        shape = f"{self.routing.top_k} of {self.count} {self.activation} experts"
        shape += f" of {self.gate_up.description} and {self.down.description}"
        shape += " with biases" * bool(self.biases)
        return f"mixture of {shape} for {self._pairs_at_a_time(rows)} pairs at a time"

    def candidates(self, rows: int) -> tuple[str | MatmulTile, ...]:
        """Return the candidates. The first is the likeliest to be fast, and serves until tuned."""
        pairs = self._pairs_at_a_time(rows)
        if form := self.gate_up.format or self.down.format:
            return low_bit_tiles(self.context, form, pairs)
        tiles = (*[LARGE_TILE] * self.context.has_large_tiles, *_PLAIN_TILES)
        grouped = [GROUPED_MM] * (rows > self.row_limits[0] and self._suits_grouped_mm)
        return *(tile for tile in tiles if tile.rows == pairs), *grouped

    def __call__(self, x: Tensor, logits: Tensor, /) -> Tensor:
        choice = self.context.chosen(self.operation(len(x)), self.candidates(len(x)))
        pairs = routing.route(logits, self.routing)
        if isinstance(choice, MatmulTile) and not self.deltas:  # it gathers and gates by itself
            inner = self._multiply(0, x, pairs, choice, self.activation)
            inner = inner if self.activation.is_gated else rowwise.activate(inner, self.activation)
        else:
            both = self._multiply(0, x.index_select(0, pairs.rows), pairs, choice)
            inner = rowwise.activate(both, self.activation)
        return routing.combine(self._multiply(1, inner, pairs, choice), pairs)

    def _multiply(
        self,
        index: int,
        x: Tensor,
        pairs: Pairs,
        choice: str | MatmulTile,
        kind: LinearKind = LinearKind.PLAIN,
    ) -> Tensor:
        """Run the first matmul or the second."""
        weights, bias = (self.gate_up, self.down)[index], (self.biases or (None, None))[index]
        if isinstance(choice, MatmulTile):
            out = matmul.multiply(x, weights, bias, pairs, choice, kind)
        else:
            out = _grouped_mm(x, weights.tensors.elements.mT, pairs.ends)
        if self.deltas:
            places = torch.arange(len(x), dtype=torch.int32, device=x.device)
            experts = torch.searchsorted(pairs.ends, places, out_int32=True, right=True)
            self.deltas[index](out, x, pairs.rows, experts)
        return out

    def _pairs_at_a_time(self, rows: int) -> int:
        limits = zip(_PAIR_LIMITS, self.row_limits, strict=True)
        return next((2 * pairs for pairs, limit in limits if rows <= limit), LARGE_TILE.rows)

    @property
    def _suits_grouped_mm(self) -> bool:
        return (
            self.context.capability[0] in _GROUPED_MAJORS
            and self.down.tensors.elements.dtype == torch.bfloat16
            and not any(side % _SIDE_MULTIPLE for side in self.down.shape)
            and self.count <= _MAX_GROUPS
            and not self.biases
        )
