"""The matmul in vector registers, which widens each weight as it is loaded."""

from numpy import float32

from stage.kernels.cpu.linear.offsets import MAX_TILES, Offsets, extent, operands
from stage.kernels.cpu.linear.panels import PanelArrays
from stage.kernels.cpu.linear.tasks import describe, finish, next_panel
from stage.kernels.cpu.primitives.jit import Array, Handle, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.operands import COLUMNS, rows_from
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import (
    address,
    aligned,
    unpack,
)
from stage.kernels.cpu.primitives.softmax import Curve
from stage.kernels.cpu.primitives.tile import ROWS, multiply

BLOCK_ROWS = MAX_TILES * ROWS


@kernel
def matmul(
    thread: Thread,
    out_handle: Handle,
    x_handle: Handle,
    factors_handle: Handle,
    blocks: Array,
    each: int,
    weights: PanelArrays,
    offsets: Offsets,
    curve: Curve,
) -> None:
    out, x, factors = unpack(out_handle), unpack(x_handle), unpack(factors_handle)
    sums = aligned(ROWS, COLUMNS, float32)
    for task in claim_tasks(thread):
        first, count, panel = describe(task, blocks, each)
        tiles, panels = -(-count // ROWS), (panel, next_panel(thread, task, blocks, each, weights))
        for tile in range(tiles):
            # 8 rows split as 4 + 4, since a tile of 2 rows would stall the CPU.
            rows = first + count * tile // tiles, first + count * (tile + 1) // tiles
            _multiply_tile(sums, x, factors, rows, weights, offsets, panels, (tile, tiles))
            finish(out, rows, sums, weights, (panel, each), curve)


@inline
def _multiply_tile(
    sums: Array,
    x: Array,
    factors: Array,
    rows: tuple[int, int],
    weights: PanelArrays,
    offsets: Offsets,
    panels: tuple[int, int],
    share: tuple[int, int],
) -> None:
    (row, end), (panel, _), depth = rows, panels, weights.stretch_rows
    size = extent(weights, end - row, share[1])
    stretch, group, left_in_group = 0, 0, weights.group_stretches
    for first in range(0, weights.values.shape[1], depth):
        left = address(x, (row, stretch * weights.stretch_words)), x.strides[0]
        right, upcoming = operands(weights, offsets, panels, share, first)
        scaling = (
            (address(factors, (row, 2 * stretch)), factors.strides[0]),
            address(weights.group_scales, (panel, group)),
            address(weights.zeros, (panel, group)),
        )
        multiply(rows_from(sums, 0), left, right, upcoming, size, scaling, first > 0)
        stretch, left_in_group = stretch + 1, left_in_group - 1
        if not left_in_group:
            group, left_in_group = group + weights.stretch_groups, weights.group_stretches
