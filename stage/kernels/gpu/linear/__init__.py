"""Linear layers. Each has a candidate for every way in which this card could multiply by it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from stage.kernels.base import LinearKind
from stage.kernels.gpu import rowwise
from stage.kernels.gpu.jit import LaunchContext
from stage.kernels.gpu.linear import blocks, fp8_inputs, matmul
from stage.kernels.gpu.linear.matmul import MatmulTile
from stage.kernels.gpu.linear.weights import DeviceWeight

CUBLAS = "cuBLAS"  # after widening a copy of the weight, if that has low bits
FP8_INPUTS = "torch._scaled_mm"

# The most rows of each class that is tuned by itself. Beyond 64, arithmetic bounds a matmul. Beyond
# 512, it may outweigh the widening of a copy, so only low bits have that limit.
_PLAIN_LIMITS, _LOW_BIT_LIMITS = (16, 64), (16, 64, 512)
_PLAIN_TILES = (
    MatmulTile(16, 16, 512, stages=3),
    MatmulTile(16, 32, 256, stages=5),
    MatmulTile(16, 64, 256, stages=4),
    MatmulTile(16, 128, 128, stages=4),
    MatmulTile(64, 16, 512, stages=2),
    MatmulTile(64, 32, 256, stages=4),
    MatmulTile(64, 64, 256, stages=3),
    MatmulTile(64, 128, 128, stages=3),
)


@dataclass(frozen=True, eq=False)
class Linear:
    context: LaunchContext
    dtype: torch.dtype
    weight: DeviceWeight
    bias: Tensor | None
    kind: LinearKind

    @property
    def row_limits(self) -> tuple[int, ...]:
        return _LOW_BIT_LIMITS if self.weight.format else _PLAIN_LIMITS

    def operation(self, rows: int) -> str:
        bias, limit = "" if self.bias is None else " with a bias", self._limit(rows)
        count = f"up to {limit}" if limit else f"over {self.row_limits[-1]}"
        return f"{self.kind} matmul of {self.weight.description}{bias} for {count} rows"

    def candidates(self, rows: int) -> tuple[str | MatmulTile, ...]:
        """Return the candidates. The first is the likeliest to be fast, and serves until tuned."""
        limit = self._limit(rows)
        if not self.weight.format:
            return CUBLAS, *(tile for tile in _PLAIN_TILES if tile.rows == limit)
        tiles = matmul.low_bit_tiles(self.context, self.weight.format, rows)
        if limit in _PLAIN_LIMITS:
            return tiles
        rounded = [FP8_INPUTS] * fp8_inputs.applies(self.context, self.weight, self.dtype)
        return (*rounded, *tiles, CUBLAS) if limit else (*rounded, CUBLAS, *tiles)

    def __call__(self, x: Tensor, /) -> Tensor:
        choice = self.context.chosen(self.operation(len(x)), self.candidates(len(x)))
        weight, (elements, _, _, input_order, _) = self.weight, self.weight.tensors
        if input_order is not None:
            x = x.index_select(1, input_order)
        if isinstance(choice, MatmulTile):
            out = matmul.multiply(self.context, x, weight, self.bias, self.kind, choice)
            return out if self.kind.is_gated else rowwise.activate(out, self.kind)
        if choice == FP8_INPUTS:
            out = fp8_inputs.multiply(x, weight, self.bias)
        else:
            wide = blocks.widened(weight, x.dtype) if weight.format else elements
            out = functional.linear(x, wide, self.bias)
        return rowwise.activate(out, self.kind)

    def lookup(self, tokens: Tensor) -> Tensor:
        """Return these rows of the weight as float32."""
        elements, _, _, input_order, _ = self.weight.tensors
        if not self.weight.format:
            return functional.embedding(tokens, elements).float()
        rows = blocks.widened(self.weight, torch.float32, tokens.contiguous())
        if input_order is None:
            return rows
        return torch.empty_like(rows).index_copy_(1, input_order.long(), rows)

    def _limit(self, rows: int) -> int | None:
        return next((limit for limit in self.row_limits if rows <= limit), None)
