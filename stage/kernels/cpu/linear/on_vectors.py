"""The matmul in vector registers, which widens each weight as it is loaded."""

from typing import Any

from numpy import float32

from stage.kernels.cpu.linear.panels import PanelArrays
from stage.kernels.cpu.linear.tasks import Curve, describe, finish
from stage.kernels.cpu.primitives.jit import Array, Handle, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.operands import COLUMNS
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import (
    address,
    aligned,
    unpack,
)
from stage.kernels.cpu.primitives.tile import ROWS, multiply

BLOCK_TILES = 16  # tiles of input that stay in cache while the weights stream past
BLOCK_ROWS = BLOCK_TILES * ROWS


@kernel
def matmul(
    thread: Thread,
    out_handle: Handle,
    x_handle: Handle,
    factors_handle: Handle,
    blocks: Array,
    each: int,
    weights: PanelArrays,
    steps: Array,
    vectors: Array,
    curve: Curve,
) -> None:
    out, x, factors = unpack(out_handle), unpack(x_handle), unpack(factors_handle)
    sums, depth = aligned(ROWS, COLUMNS, float32), weights.values.shape[1]
    for task in claim_tasks(thread):
        first, rows, panel, following = describe(task, blocks, each)
        tiles = -(-rows // ROWS)
        for tile in range(tiles):
            # Each tile prefetches its share of the next panel, so that memory is never idle.
            share = address(weights.values, (following, tile * depth // tiles))
            # A single tile is bound by memory, and then sparse prefetches beat dense ones.
            upcoming = share, tiles - 1, address(vectors, (tiles - 1 or BLOCK_TILES - 1,))
            # 8 rows split as 4 + 4, since a tile of 2 rows would stall the CPU.
            row, end = first + rows * tile // tiles, first + rows * (tile + 1) // tiles
            _multiply_tile(sums, x, factors, (row, end), weights, panel, steps, vectors, upcoming)
            finish(out, (row, end), sums, weights, (panel, each), curve)


@inline
def _multiply_tile(
    sums: Array,
    x: Array,
    factors: Array,
    rows: tuple[int, int],
    weights: PanelArrays,
    panel: int,
    steps: Array,
    vectors: Array,
    upcoming: Any,
) -> None:
    (row, end), (share, pace, spread), depth = rows, upcoming, weights.stretch_rows
    out, values = (address(sums, (0,)), sums.strides[0]), address(weights.values, (panel,))
    stretch, group, left_in_group = 0, 0, weights.group_stretches
    for first in range(0, weights.values.shape[1], depth):
        left = address(x, (row, stretch * weights.stretch_words)), x.strides[0]
        right = values, address(steps, (0, first)), address(vectors, (0,))
        scaling = (
            (address(factors, (row, 2 * stretch)), factors.strides[0]),
            address(weights.group_scales, (panel, group)),
            address(weights.zeros, (panel, group)),
        )
        ahead = share, address(steps, (pace, first)), spread
        multiply(out, left, right, ahead, (end - row, depth), scaling, first > 0)
        stretch, left_in_group = stretch + 1, left_in_group - 1
        if not left_in_group:
            group, left_in_group = group + 1, weights.group_stretches
