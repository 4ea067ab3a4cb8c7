"""The matmul on AMX. A panel of low bits is widened once for all the rows of a block."""

import numpy as np
from numpy import float32

from stage.kernels.cpu.linear.offsets import Offsets, operands
from stage.kernels.cpu.linear.panels import PanelArrays
from stage.kernels.cpu.linear.tasks import describe, finish, next_panel
from stage.kernels.cpu.primitives import amx
from stage.kernels.cpu.primitives.jit import Array, Handle, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.operands import COLUMNS, rows_from
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import (
    address,
    aligned,
    is_bfloat16,
    location,
    unpack,
)
from stage.kernels.cpu.primitives.softmax import Curve

BLOCK_ROWS = 8 * amx.ROWS  # which stay in the second cache while the weights stream past


@kernel
def matmul(
    thread: Thread,
    out_handle: Handle,
    x_handle: Handle,
    blocks: Array,
    each: int,
    weights: PanelArrays,
    offsets: Offsets,
    curve: Curve,
) -> None:
    out, x, values = unpack(out_handle), unpack(x_handle), weights.values
    sums, depth = aligned(amx.ROWS, COLUMNS, float32), x.shape[1] // amx.STEP
    widened = aligned(0 if is_bfloat16(values) else x.shape[1] // 2, 2 * COLUMNS, np.int16)
    widened[values.shape[1] * weights.row_inputs // 2 :] = 0
    for task in claim_tasks(thread):
        first, rows, panel = describe(task, blocks, each)
        tiles, dense = -(-rows // amx.ROWS), location(address(values, (panel,)))
        following = next_panel(thread, task, blocks, each, weights)
        if tiles and not is_bfloat16(values):
            _widen(widened, weights, panel, following if tiles == 1 else dense, offsets)
            dense = location(address(widened, (0,)))
        for tile in range(tiles):
            row, end = first + rows * tile // tiles, first + rows * (tile + 1) // tiles
            upcoming, size = (following, values.strides[0], tile, tiles), (end - row, depth)
            amx.multiply(rows_from(sums, 0), rows_from(x, row), dense, upcoming, size, False)
            finish(out, (row, end), sums, weights, (panel, each), curve)


@inline
def _widen(
    widened: Array, weights: PanelArrays, panel: int, following: int, offsets: Offsets
) -> None:
    """Widen a panel, group by group, and prefetch the one at the address `following`."""
    rows = weights.values.shape[1]
    group_rows = weights.stretch_rows * weights.group_stretches // weights.stretch_groups
    for group, first in enumerate(range(0, rows, group_rows)):
        right, upcoming = operands(weights, offsets, (panel, following), (0, 1), first)
        factors = (
            address(weights.group_scales, (panel, group)),
            address(weights.zeros, (panel, group)),
        )
        target = address(widened, (first * weights.row_inputs // 2,))
        amx.widen(target, right, upcoming, min(group_rows, rows - first), factors)
