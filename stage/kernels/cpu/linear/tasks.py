"""What both matmul kernels do before and after a product.

The rows of the input are cut into *blocks*, each of which is (expert, first row, end of its rows).
A dense layer is expert 0. A task is one block times one panel.
"""

from typing import Any

import numpy as np

from stage.kernels.cpu.linear.panels import PanelArrays
from stage.kernels.cpu.primitives.jit import Array, Handle, Pointer, as_index, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.operands import COLUMNS
from stage.kernels.cpu.primitives.pool import claim_tasks, own_run
from stage.kernels.cpu.primitives.simd import (
    address,
    location,
    unpack,
)
from stage.kernels.cpu.primitives.softmax import Curve, activated, gated
from stage.kernels.cpu.primitives.vector import encode, load, store

ENCODED_ROWS = 12  # by one task
_HALF = COLUMNS // 2


@kernel
def encode_rows(
    thread: Thread,
    left_handle: Handle,
    factors_handle: Handle,
    x_handle: Handle,
    blocks: Array,
    pieces: int,
    orders: Any,
    stretch: int,
) -> None:
    """Reorder, pad and convert the inputs, and give each stretch its factors."""
    left, factors, x = unpack(left_handle), unpack(factors_handle), unpack(x_handle)
    inputs, stretches = x.shape[1], factors.shape[1] // 2
    copy = np.zeros(stretches * stretch, x.dtype)
    for task in claim_tasks(thread):
        block, piece = divmod(task, pieces)
        first = blocks[block, 1] + piece * ENCODED_ROWS
        for row in range(first, min(first + ENCODED_ROWS, blocks[block, 2])):
            source = address(x, (row,))
            if orders is not None or inputs < len(copy):
                for i in range(inputs):
                    copy[i] = source[i if orders is None else orders[blocks[block, 0], i]]
                source = address(copy, (0,))
            for index in range(stretches):
                scale, total = encode(
                    address(left, (row,)), source, index * stretch, (index + 1) * stretch, False
                )
                factors[row, 2 * index], factors[row, 2 * index + 1] = scale, total


@inline
def describe(task: int, blocks: Array, each: int) -> tuple[int, int, int]:
    """Return a task's first row, its number of rows, and its panel."""
    block, own = divmod(task, each)
    return blocks[block, 1], blocks[block, 2] - blocks[block, 1], blocks[block, 0] * each + own


@inline
def next_panel(thread: Thread, task: int, blocks: Array, each: int, weights: PanelArrays) -> int:
    """Return the address of the panel that this thread will likely read next."""
    first, stop = own_run(thread, len(blocks) * each)
    if first <= task < stop - 1:
        return as_index(location(address(weights.values, (describe(task + 1, blocks, each)[2],))))
    start, stride, count = weights.successor[0], weights.successor[1], weights.successor[2]
    return as_index(start + stride * own_run(thread, count)[0])


@inline
def finish(
    out: Array,
    rows: tuple[int, int],
    sums: Array,
    weights: PanelArrays,
    place: tuple[int, int],
    curve: Curve,
) -> None:
    """Turn a tile's sums into outputs. `place` is its panel, and the panels of one matmul."""
    (first, end), (panel, each), outputs = rows, place, out.shape[1]
    scales, biases = address(weights.column_scales, (panel,)), address(weights.biases, (panel,))
    column = panel % each * (_HALF if curve[0] else COLUMNS)
    for row in range(first, end):
        target, source = address(out, (row,)), address(sums, (row - first,))
        low, high = _half(source, 0, scales, biases), _half(source, _HALF, scales, biases)
        if curve[0]:
            store(target, column, outputs, gated(target, low, high, curve))
        else:
            if curve[1]:
                low, high = activated(target, low, curve), activated(target, high, curve)
            store(target, column, outputs, low)
            store(target, column + _HALF, outputs, high)


@inline
def _half(sums: Pointer, start: int, scales: Any, biases: Any) -> Any:
    values = load(sums, start, COLUMNS, _HALF)
    if scales is not None:
        values = values * load(scales, start, COLUMNS, _HALF)
    if biases is not None:
        values = values + load(biases, start, COLUMNS, _HALF)
    return values
