"""Adds adapters' deltas in two kernels, which find each row's adapter on the device.

In a block of rows, the first that has an adapter *leads* all that have it, so they share one
product. With few rows, each possible leader has a program of its own.
"""

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.adapters import ALIGNMENT, LARGEST_VALUE, AdapterTables, padded
from stage.kernels.gpu.jit import BLOCK_ELEMENTS, cdiv, helper, kernel, next_power_of_2

_ROWS, _ALIGNMENT = tl.constexpr(16), tl.constexpr(ALIGNMENT)
_UNIT = tl.constexpr(1 / LARGEST_VALUE)
_FEW_ROWS = 256
_SPLIT = 1024  # inputs, for one program
_LEAST_SIDE = 16  # of a product on tensor cores


def add_deltas(
    tables: AdapterTables, out: Tensor, x: Tensor, entries: Tensor, first: int, count: int
) -> None:
    out = out[0] if out.ndim == 3 else out  # one part of a branch's sum
    assert out.is_contiguous() and x.is_contiguous()
    (rows, inputs), outputs, highest = x.shape, out.shape[1], tables.scales.shape[1]
    lanes, rank = (
        _ROWS.value if rows <= _FEW_ROWS else 1,
        max(_LEAST_SIDE, next_power_of_2(highest)),
    )
    block, splits = max(_LEAST_SIDE, BLOCK_ELEMENTS // rank), cdiv(inputs, _SPLIT)
    hidden = x.new_empty(splits, rows, count, rank, dtype=torch.float32)
    shared = hidden, entries, tables, rows, first, lanes, padded(inputs), rank, block
    leaders = cdiv(rows, _ROWS.value) * lanes
    _shrink[leaders, count, splits](x, *shared, inputs, highest, _SPLIT, num_stages=2)
    _expand[leaders, count, cdiv(outputs, block)](out, *shared, outputs, splits, x.itemsize == 4)


@helper
def _led(own: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Return the entry of the rows that this lane leads, which is negative if it leads none."""
    lanes = tl.arange(0, _ROWS)
    entry = tl.sum(tl.where(lanes == lane, own, 0))
    return tl.where(tl.min(tl.where(own == entry, lanes, _ROWS)) == lane, entry, -1)


@helper
def _load_values(
    tables: tl.tuple,
    at: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    B_START: tl.constexpr,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Load these columns of a projection's rows, as float32 from -1 to 1."""
    place, each = tables.places + 4 * at, tl.arange(0, RANK)[:, None]
    stride = B_START + tl.cdiv(tl.load(place + 3), _ALIGNMENT) * _ALIGNMENT
    start = tl.multiple_of(tl.load(place), _ALIGNMENT)
    mask &= each < tl.load(place + 1)
    return tl.load(tables.elements + start + each * stride + column, mask, 0).to(tl.float32) * _UNIT


@kernel
def _shrink(
    x: tl.tensor,
    hidden: tl.tensor,
    entries: tl.tensor,
    tables: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    B_START: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    HIGHEST: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """A program multiplies some inputs of the rows that it leads by one projection's A."""
    row = (tl.program_id(0) // lanes).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    own, part, split = tl.load(entries + row, row < rows, -1), tl.program_id(1), tl.program_id(2)
    each, begin = tl.arange(0, RANK)[None, :], split * SPLIT
    targets = hidden + ((split * rows + row[:, None]) * tl.num_programs(1) + part) * RANK + each
    for lane in range(tl.program_id(0) % lanes, _ROWS, lanes):
        entry = _led(own, lane)
        at, is_led = entry + first + part, (own == entry)[:, None]
        rank = tl.load(tables.places + 4 * at + 1, entry >= 0, 0)
        if rank > 0:
            sums = tl.zeros((_ROWS, RANK), tl.float32)
            for start in range(begin, tl.minimum(begin + SPLIT, INPUTS), BLOCK):
                column = start + tl.arange(0, BLOCK)[None, :]
                block = tl.load(x + row[:, None] * INPUTS + column, is_led & (column < INPUTS), 0)
                a = _load_values(tables, at, column, column < B_START, B_START, RANK)
                sums = tl.dot(block, tl.trans(a.to(block.dtype)), sums, input_precision="ieee")
            scales = tl.load(tables.scales + at * HIGHEST + each, each < rank, 0)
            tl.store(targets, sums * scales, is_led)


@kernel
def _expand(
    out: tl.tensor,
    hidden: tl.tensor,
    entries: tl.tensor,
    tables: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    B_START: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    IS_EXACT: tl.constexpr,
) -> None:
    """A program multiplies by some of one projection's B, and adds that to the rows it leads."""
    row = (tl.program_id(0) // lanes).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    own, part = tl.load(entries + row, row < rows, -1), tl.program_id(1)
    begin, stride = tl.program_id(2) * BLOCK, tl.num_programs(1) * RANK
    sources = hidden + row[:, None] * stride + part * RANK + tl.arange(0, RANK)[None, :]
    column = begin + tl.arange(0, BLOCK)[None, :]
    for lane in range(tl.program_id(0) % lanes, _ROWS, lanes):
        entry = _led(own, lane)
        at, is_led = entry + first + part, (own == entry)[:, None]
        place = tables.places + 4 * at
        rank, width = tl.load(place + 1, entry >= 0, 0), tl.load(place + 3, entry >= 0, 0)
        if (rank > 0) & (begin < width):
            sums = tl.zeros((_ROWS, RANK), tl.float32)
            for split in range(SPLITS):
                sums += tl.load(sources + split * rows * stride, is_led, 0)
            is_stored = column < tl.cdiv(width, _ALIGNMENT) * _ALIGNMENT
            b = _load_values(tables, at, B_START + column, is_stored, B_START, RANK)
            delta = tl.dot(sums, b, input_precision="ieee" if IS_EXACT else "tf32")
            targets = out + row[:, None] * OUTPUTS + tl.load(place + 2) + column
            mask = is_led & (column < width)
            tl.store(targets, tl.load(targets, mask, 0).to(tl.float32) + delta, mask)
