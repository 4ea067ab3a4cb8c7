"""Matmuls of `Panels`, with the bias and the gated activation applied to each finished tile.

The rows of the input are cut into *blocks*, each of which is (expert, first row, end of its rows).
A dense layer is expert 0. A task is one block times one panel.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from stage.kernels.base import GATE_CURVES, LinearKind
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.panels import PanelArrays, Panels
from stage.kernels.cpu.primitives.jit import Array, Handle, Pointer, array, handle, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.products import INPUTS_PER_WORD
from stage.kernels.cpu.primitives.simd import address, aligned, unpack
from stage.kernels.cpu.primitives.softmax import gated
from stage.kernels.cpu.primitives.tile import COLUMNS, ROWS, VECTORS, multiply
from stage.kernels.cpu.primitives.vector import encode, load, store

_BLOCK_TILES = 16  # tiles of input that stay in cache while the weights stream past
BLOCK_ROWS = _BLOCK_TILES * ROWS
_HALF = COLUMNS // 2
_ENCODED_ROWS = 12  # by one task
_NO_FACTORS = handle(_unused := torch.zeros(1, 2))


class PanelLinear:
    def __init__(
        self, panels: Panels, bias: Tensor | None, kind: LinearKind, dtype: torch.dtype
    ) -> None:
        self._panels, self._dtype, self.lookup = panels, dtype, panels.rows
        arrays = panels.arrays(bias)
        rows, row_bytes = arrays.values.shape[1], arrays.values.strides[1]
        offsets = _offsets(rows, row_bytes), _offsets(VECTORS, row_bytes // VECTORS)
        self._operands = arrays, *offsets, GATE_CURVES.get(kind, (0.0, 0.0))
        self._orders = None if panels.orders is None else array(panels.orders)

    def __call__(self, x: Tensor, blocks: Array | None = None) -> Tensor:
        panels, rows = self._panels, x.shape[0]
        blocks, factors = _even_blocks(rows) if blocks is None else blocks, _NO_FACTORS
        if x.dtype != panels.left or panels.inputs < panels.depth or self._orders is not None:
            x, scales = self._as_left_operand(x, blocks)
            factors = handle(scales)
        out = torch.empty(rows, panels.outputs, dtype=self._dtype)
        tasks = len(blocks) * panels.each
        launch(
            _matmul, tasks, handle(out), handle(x), factors, blocks, panels.each, *self._operands
        )
        return out

    def _as_left_operand(self, x: Tensor, blocks: Array) -> tuple[Tensor, Tensor]:
        """Reorder, pad and convert the inputs. Return them, and each stretch's factors."""
        panels, rows = self._panels, x.shape[0]
        words = panels.depth // INPUTS_PER_WORD.get(panels.left, 1)
        left = torch.empty(rows, words, dtype=panels.left)
        factors = torch.empty(rows, 2 * panels.depth // panels.stretch)
        pieces = -(-min(rows, BLOCK_ROWS) // _ENCODED_ROWS)
        how = blocks, pieces, self._orders, panels.stretch
        launch(_encode_rows, len(blocks) * pieces, handle(left), handle(factors), handle(x), *how)
        return left, factors


@cache
def _even_blocks(rows: int) -> Array:
    tiles, count = -(-rows // ROWS), -(-rows // BLOCK_ROWS)
    bounds = np.minimum(rows, tiles * np.arange(count + 1) // max(count, 1) * ROWS)
    return np.stack([np.zeros(count, np.intp), bounds[:-1], bounds[1:]], axis=1)


@cache
def _offsets(count: int, stride: int) -> Array:
    """Return rows of offsets. Row n advances by stride / (n + 1), for n + 1 tiles to prefetch."""
    return np.arange(count) * stride // np.arange(1, _BLOCK_TILES + 1)[:, None]


@kernel
def _encode_rows(
    thread: Thread,
    left_handle: Handle,
    factors_handle: Handle,
    x_handle: Handle,
    blocks: Array,
    pieces: int,
    orders: Any,
    stretch: int,
) -> None:
    left, factors, x = unpack(left_handle), unpack(factors_handle), unpack(x_handle)
    inputs, stretches = x.shape[1], factors.shape[1] // 2
    copy = np.zeros(stretches * stretch, x.dtype)
    for task in claim_tasks(thread):
        block, piece = divmod(task, pieces)
        first = blocks[block, 1] + piece * _ENCODED_ROWS
        for row in range(first, min(first + _ENCODED_ROWS, blocks[block, 2])):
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


@kernel
def _matmul(
    thread: Thread,
    out_handle: Handle,
    x_handle: Handle,
    factors_handle: Handle,
    blocks: Array,
    each: int,
    weights: PanelArrays,
    steps: Array,
    vectors: Array,
    curve: tuple[float, float],
) -> None:
    out, x, factors = unpack(out_handle), unpack(x_handle), unpack(factors_handle)
    sums, depth = aligned(ROWS, COLUMNS, float32), weights.values.shape[1]
    for task in claim_tasks(thread):
        (block, own), (next_block, next_own) = divmod(task, each), divmod(task + 1, each)
        panel = blocks[block, 0] * each + own
        following = blocks[min(next_block, len(blocks) - 1), 0] * each + next_own
        if following == 0:  # The next matmul's weights follow in memory.
            following = panel + 1 if next_block == len(blocks) else 0
        first, rows = blocks[block, 1], blocks[block, 2] - blocks[block, 1]
        tiles = -(-rows // ROWS)
        scales, biases = address(weights.column_scales, (panel,)), address(weights.biases, (panel,))
        for tile in range(tiles):
            # Each tile prefetches its share of the next panel, so that memory is never idle.
            share = address(weights.values, (following, tile * depth // tiles))
            # A single tile is bound by memory, and then sparse prefetches beat dense ones.
            upcoming = share, tiles - 1, address(vectors, (tiles - 1 or _BLOCK_TILES - 1,))
            # 8 rows split as 4 + 4, since a tile of 2 rows would stall the CPU.
            row, end = first + rows * tile // tiles, first + rows * (tile + 1) // tiles
            _multiply_tile(sums, x, factors, (row, end), weights, panel, steps, vectors, upcoming)
            for index in range(end - row):
                target = address(out, (row + index,))
                _finish(target, own, out.shape[1], address(sums, (index,)), scales, biases, curve)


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


@inline
def _finish(
    out: Pointer, panel: int, outputs: int, sums: Pointer, scales: Any, biases: Any, curve: Any
) -> None:
    """Turn a row of a tile's sums into outputs."""
    low, high = _half(sums, 0, scales, biases), _half(sums, _HALF, scales, biases)
    if curve[0]:
        store(out, panel * _HALF, outputs, gated(out, low, high, curve))
    else:
        store(out, panel * COLUMNS, outputs, low)
        store(out, panel * COLUMNS + _HALF, outputs, high)


@inline
def _half(sums: Pointer, start: int, scales: Any, biases: Any) -> Any:
    values = load(sums, start, COLUMNS, _HALF)
    if scales is not None:
        values = values * load(scales, start, COLUMNS, _HALF)
    if biases is not None:
        values = values + load(biases, start, COLUMNS, _HALF)
    return values
