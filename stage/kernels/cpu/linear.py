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
    """Keeps the weight as panels of one tile's columns, each read front to back."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arena: Arena
    ) -> None:
        if dtype != torch.float32 or weight.itemsize > dtype.itemsize:
            weight = weight.to(dtype)
        self._outputs, self._inputs = weight.shape
        steps = interleaved(weight.dtype)
        self._padding = 0, -self._inputs % steps
        padded = functional.pad(weight, (*self._padding, 0, -self._outputs % COLUMNS))
        self._panels = arena.copy(
            padded.view(-1, COLUMNS, padded.shape[1] // steps, steps).transpose(1, 2)
        )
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
        if self._outputs < self._width:
            out = out[:, : self._outputs].contiguous()
        return out if self._bias is None else out.add_(self._bias)

    def lookup(self, tokens: Tensor) -> Tensor:
        found = self._panels[tokens // COLUMNS, :, tokens % COLUMNS]
        return found.flatten(1)[:, : self._inputs].float()


@cache
def _offsets(count: int, stride: int) -> Array:
    """Row n steps through memory at 1 / (n + 1) of the stride."""
    return np.arange(count) * stride // np.arange(1, _BLOCK_TILES + 1)[:, None]


@kernel
def _matmul(result: Handle, given: Handle, panels: Array, steps: Array, vectors: Array) -> None:
    out, x = unpack(result), unpack(given)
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
    """A task is one block of rows times one panel."""
    rows, depth = len(x), panels.shape[1]
    tiles = -(-rows // ROWS)
    height = -(-rows // tiles)  # 8 rows are 4 + 4, since a tile of 2 leaves the CPU waiting
    while True:
        task = claim(runs, thread)
        if task < 0:
            return
        block, panel = divmod(task, len(panels))
        first, stop = tiles * block // blocks, tiles * (block + 1) // blocks
        weights = (
            address(panels, (panel, 0, 0, 0)),
            address(steps, (0, 0)),
            address(vectors, (0, 0)),
        )
        slowed = stop - first - 1
        for tile in range(first, stop):
            # Each tile fetches its share of the next panel, so that memory is never idle.
            share = address(panels, (panel + 1, (tile - first) * depth // (stop - first), 0, 0))
            # A lone tile outruns memory, and then sparse hints serve better than dense ones.
            spread = address(vectors, (slowed or _BLOCK_TILES - 1, 0))
            upcoming = share, address(steps, (slowed, 0)), spread
            row = tile * height
            sums = address(out, (row, panel * COLUMNS)), out.strides[0]
            inputs = address(x, (row, 0)), x.strides[0]
            multiply(sums, inputs, weights, upcoming, min(height, rows - row), depth)
