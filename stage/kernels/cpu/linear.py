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
from stage.kernels.cpu.primitives.jit import Array, Handle, array, handle, helper, kernel, scalar
from stage.kernels.cpu.primitives.simd import address, unpack
from stage.kernels.cpu.primitives.tasks import claim, divide
from stage.kernels.cpu.primitives.tile import COLUMNS, LANES, ROWS, VECTORS, left_type, multiply

_BLOCK_TILES = 16  # tiles of input that stay in cache while the weights stream past
BLOCK_ROWS = _BLOCK_TILES * ROWS


def as_panels(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """View a weight as panels, each one tile wide and to be read sequentially."""
    if dtype != torch.float32 or weight.itemsize > dtype.itemsize:
        weight = weight.to(dtype)
    (outputs, inputs), steps = weight.shape, interleaved(weight.dtype)
    if outputs % COLUMNS or inputs % steps:
        weight = functional.pad(weight, (0, -inputs % steps, 0, -outputs % COLUMNS))
    return weight.view(-1, COLUMNS, weight.shape[1] // steps, steps).transpose(1, 2)


def panel_operands(panels: Tensor) -> tuple[Array, Array, Array]:
    """Return the arguments with which `multiply_panel` reads these panels."""
    stored = array(panels)
    row, column = stored.strides[1:3]
    return stored, _offsets(stored.shape[1], row), _offsets(VECTORS, LANES * column)


def as_left_operand(x: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    if x.dtype != (wanted := left_type(dtype)):
        x = x.to(wanted)
    return functional.pad(x, (0, width - x.shape[1])) if x.shape[1] < width else x


class PanelLinear:
    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arena: Arena
    ) -> None:
        self._out_features, self._in_features = weight.shape
        self._panels = arena.copy(as_panels(weight, dtype))
        count, depth, _, steps = self._panels.shape
        self._operands = panel_operands(self._panels)
        self._width, self._depth = count * COLUMNS, depth * steps
        self._bias, self._dtype = bias, dtype

    def __call__(self, x: Tensor) -> Tensor:
        x = as_left_operand(x, self._dtype, self._depth)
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
    blocks = -(-len(x) // BLOCK_ROWS)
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
    tiles = -(-len(x) // ROWS)
    while True:
        task = claim(runs, thread)
        if task < 0:
            return
        block, panel = divmod(task, len(panels))
        first, stop = tiles * block // blocks * ROWS, tiles * (block + 1) // blocks * ROWS
        rows, column = (first, min(stop, len(x))), panel * COLUMNS
        multiply_panel(out, x, rows, column, panels, panel, panel + 1, steps, vectors)


@scalar
def multiply_panel(
    out: Array,
    x: Array,
    rows: tuple[int, int],
    column: int,
    panels: Array,
    panel: int,
    following: int,
    steps: Array,
    vectors: Array,
) -> None:
    """Multiply a range of up to `BLOCK_ROWS` rows by one panel, and prefetch the following one."""
    (first, stop), depth = rows, panels.shape[1]
    tiles = -(-(stop - first) // ROWS)
    right = address(panels, (panel, 0, 0, 0)), address(steps, (0, 0)), address(vectors, (0, 0))
    for tile in range(tiles):
        # Each tile prefetches its share of the next panel, so that memory is never idle.
        share = address(panels, (following, tile * depth // tiles, 0, 0))
        # A single tile is bound by memory, and then sparse prefetches beat dense ones.
        spread = address(vectors, (tiles - 1 or _BLOCK_TILES - 1, 0))
        upcoming = share, address(steps, (tiles - 1, 0)), spread
        # 8 rows split as 4 + 4, since a tile of 2 rows would stall the CPU.
        row, end = (
            first + (stop - first) * tile // tiles,
            first + (stop - first) * (tile + 1) // tiles,
        )
        sums = address(out, (row, column)), out.strides[0]
        multiply(sums, (address(x, (row, 0)), x.strides[0]), right, upcoming, end - row, depth)
