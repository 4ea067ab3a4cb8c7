"""Adds adapters' deltas, a row at a time. Each row reads its adapter from end to end, once."""

import numpy as np
from numpy import float32, uint8
from torch import Tensor

from stage.kernels.adapters import ALIGNMENT, LARGEST_VALUE, AdapterTables, AddDeltas
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.primitives.jit import Array, Handle, Pointer, handle, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import (
    CACHE_LINE,
    address,
    aligned,
    location,
    pointer,
    prefetch,
    unpack,
)
from stage.kernels.cpu.primitives.vector import WIDE, copy, load, store, total

_VALUE_BYTES = 2
_AHEAD_BYTES = 2048
_UNIT = float32(LARGEST_VALUE**-2)


def bind(tables: AdapterTables) -> AddDeltas:
    arrays = tables.elements.numpy(), tables.places.numpy(), tables.scales.numpy()

    def add_deltas(out: Tensor, x: Tensor, entries: Tensor, first: int, count: int) -> None:
        given = handle(out), handle(x), entries.data_ptr(), first, count
        launch(_add_deltas, x.shape[0], *given, *arrays)

    return add_deltas


@kernel
def _add_deltas(
    thread: Thread,
    out_handle: Handle,
    x_handle: Handle,
    entries_address: int,
    first: int,
    count: int,
    values: Array,
    places: Array,
    scales: Array,
) -> None:
    out, x, entries = unpack(out_handle), unpack(x_handle), pointer(entries_address, np.int32(0))
    inputs, buffer = x.shape[1], aligned(1, out.shape[1], float32)
    b_start = _VALUE_BYTES * (inputs + -inputs % ALIGNMENT)
    for row in claim_tasks(thread):
        sums = address(buffer, (0,))  # in the loop, or the buffer would be freed before it
        for at in range(entries[row] + first, entries[row] + first + count * (entries[row] >= 0)):
            rank, width = places[at, 1], places[at, 3]
            if rank:
                target = address(out, (row, places[at, 2]))
                start = location(address(values, (places[at, 0],)))
                copy(sums, target, width)
                for each in range(rank):
                    factor = _dot(address(x, (row,)), start, inputs) * _UNIT * scales[at, each]
                    _add_scaled(sums, start + b_start, width, factor)
                    start += b_start + _VALUE_BYTES * (width + -width % ALIGNMENT)
                copy(target, sums, width)


@inline
def _load_values(start: int, at: int, stop: int) -> Pointer:
    """Widen int16, for which uint32 stands, and prefetch as much of what follows."""
    for line in range(0, WIDE * _VALUE_BYTES, CACHE_LINE):
        prefetch(pointer(start + _VALUE_BYTES * at + _AHEAD_BYTES + line, uint8(0)))
    return load(pointer(start, np.uint32(0)), at, stop, WIDE)


@inline
def _dot(x: Pointer, start: int, width: int) -> float32:
    sums = load(x, 0, 0, WIDE)
    for at in range(0, width, WIDE):
        sums = sums + load(x, at, width, WIDE) * _load_values(start, at, width)
    return float32(total(sums))


@inline
def _add_scaled(sums: Pointer, start: int, width: int, factor: float32) -> None:
    for at in range(0, width, WIDE):
        store(
            sums, at, width, load(sums, at, width, WIDE) + _load_values(start, at, width) * factor
        )
