"""Matmuls with weights packed once, at load time.

Decoding is bound by the bytes of weights that it reads, so weights are never widened in memory.
A bfloat16 checkpoint that is served in float32 is widened in registers, which loses nothing.
"""

from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.layout import interleaved
from stage.kernels.cpu.memory import Arena
from stage.kernels.cpu.primitives.jit import Array, Handle, array, handle, helper, kernel
from stage.kernels.cpu.primitives.simd import address, unpack
from stage.kernels.cpu.primitives.tasks import claim, divide
from stage.kernels.cpu.primitives.tile import COLUMNS, LANES, ROWS, VECTORS, left_type, multiply

_BLOCK_TILES = 16  # tiles of input that stay in cache while the weights stream past


class PanelLinear:
    """This linear layer packs its weight into panels, each one tile wide and read sequentially."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arena: Arena
    ) -> None:
        if dtype != torch.float32 or weight.itemsize > dtype.itemsize:
            weight = weight.to(dtype)
        self._out_features, self._in_features = weight.shape
        steps = interleaved(weight.dtype)
        self._padding = 0, -self._in_features % steps
        padded = functional.pad(weight, (*self._padding, 0, -self._out_features % COLUMNS))
        packed = padded.view(-1, COLUMNS, padded.shape[1] // steps, steps).transpose(1, 2)
        self._panels = arena.copy(packed)
        panels = array(self._panels)
        row, column = panels.strides[1:3]
        self._operands = panels, _offsets(panels.shape[1], row), _offsets(VECTORS, LANES * column)
        self._width = len(padded)
        self._bias, self._dtype, self._left_type = bias, dtype, left_type(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype != self._left_type:
            x = x.to(self._left_type)
        if self._padding[1]:
            x = functional.pad(x, self._padding)
        out = torch.empty(x.shape[0], self._width, dtype=self._dtype)
        launch(_matmul, handle(out), handle(x), *self._operands)
        if self._out_features < self._width:
            out = out[:, : self._out_features].contiguous()
        return out if self._bias is None else out.add_(self._bias)

    def lookup(self, tokens: Tensor) -> Tensor:
        rows = self._panels[tokens // COLUMNS, :, tokens % COLUMNS]
        return rows.flatten(1)[:, : self._in_features].float()


@cache
def _offsets(count: int, stride: int) -> Array:
    """Return rows of offsets. Row n advances by stride / (n + 1), for n + 1 tiles to prefetch."""
    return np.arange(count) * stride // np.arange(1, _BLOCK_TILES + 1)[:, None]


@kernel
def _matmul(
    out_handle: Handle, x_handle: Handle, panels: Array, steps: Array, vectors: Array
) -> None:
    out, x = unpack(out_handle), unpack(x_handle)
    blocks = -(-len(x) // (ROWS * _BLOCK_TILES))
    runs = divide(blocks * len(panels))
    for thread in prange(len(runs)):
        _multiply_blocks(runs, thread, blocks, out, x, panels, steps, vectors)


@helper
def _multiply_blocks(
    runs: Array,
    thread: int,
    blocks: int,
    out: Array,
    x: Array,
    panels: Array,
    steps: Array,
    vectors: Array,
) -> None:
    """Claim and compute tasks until none is left. A task is one block of rows times one panel."""
    rows, depth = len(x), panels.shape[1]
    tiles = -(-rows // ROWS)
    height = -(-rows // tiles)  # 8 rows split as 4 + 4, since a tile of 2 rows would stall the CPU
    while True:
        task = claim(runs, thread)
        if task < 0:
            return
        block, panel = divmod(task, len(panels))
        first, stop = tiles * block // blocks, tiles * (block + 1) // blocks
        right = (
            address(panels, (panel, 0, 0, 0)),
            address(steps, (0, 0)),
            address(vectors, (0, 0)),
        )
        slowdown = stop - first - 1
        for tile in range(first, stop):
            # Each tile prefetches its share of the next panel, so that memory is never idle.
            share = address(panels, (panel + 1, (tile - first) * depth // (stop - first), 0, 0))
            # A single tile is bound by memory, and then sparse prefetches beat dense ones.
            spread = address(vectors, (slowdown or _BLOCK_TILES - 1, 0))
            upcoming = share, address(steps, (slowdown, 0)), spread
            row = tile * height
            sums = address(out, (row, panel * COLUMNS)), out.strides[0]
            left = address(x, (row, 0)), x.strides[0]
            multiply(sums, left, right, upcoming, min(height, rows - row), depth)
