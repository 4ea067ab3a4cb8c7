"""The two forms of the recurrence for one value head: a step, and a chunk made of matmuls.

With G[i] the log-decay from a chunk's start to its row i, and D[i, j] = exp(G[i] - G[j]):

    U[i] = beta[i] * (v[i] - exp(G[i]) * k[i] @ S - sum over j < i of D[i, j] * k[i].k[j] * U[j])
    O[i] = exp(G[i]) * q[i] @ S + sum over j <= i of D[i, j] * q[i].k[j] * U[j]
    S    = exp(G[last]) * S + sum over j of D[last, j] * outer(k[j], U[j])

Without the delta rule, U[i] is only v[i] times its step size.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from stage.kernels.cpu.primitives.jit import Array, Pointer, as_index, helper, inline
from stage.kernels.cpu.primitives.operands import COLUMNS, VECTORS
from stage.kernels.cpu.primitives.products import LANES
from stage.kernels.cpu.primitives.simd import CACHE_LINE, address, aligned
from stage.kernels.cpu.primitives.softmax import exp
from stage.kernels.cpu.primitives.tile import ROWS, multiply
from stage.kernels.cpu.primitives.vector import load, store
from stage.kernels.states import StateLayout

CHUNK = 32
RUN = 32  # the floats of a vector, of which a few fit in the registers together
_PADDED = max(COLUMNS, RUN, CHUNK)  # a multiple of this is read and written in each padded row


class Scratch(NamedTuple):
    """A thread's memory for one key head. All is float32, but for the log-decays."""

    matrices: Array  # [value heads * key_dim, padded value_dim]
    window: Array  # [taps - 1 + CHUNK, channels]: the convolution's inputs
    mixed: Array  # [CHUNK, channels]: its outputs
    outputs: Array  # [CHUNK, value heads * value_dim]
    log_decays: Array  # float64 [CHUNK]: G, whose differences must not lose digits
    strengths: Array  # [CHUNK]: beta, or the step size
    keys: Array  # [key_dim, padded CHUNK]: transposed
    key_products: Array  # [CHUNK, padded CHUNK]: k[i].k[j]
    query_products: Array  # likewise: q[i].k[j]
    weights: Array  # likewise: D, and then D times the products of the queries
    updates: Array  # [CHUNK, padded value_dim]: U
    sums: Array  # likewise: O
    offsets: Array  # of the vectors in a row of a tile, in bytes


@helper
def allocate(layout: StateLayout) -> Scratch:
    values, rows = layout.group * layout.value_dim, layout.group * layout.key_dim
    channels = 2 * layout.key_dim + values
    # One more cache line keeps the rows of a column from sharing a few of the cache's sets.
    dim = _round_up(layout.value_dim) + CACHE_LINE // 4
    return Scratch(
        _matrix(rows, dim),
        _matrix(layout.taps - 1 + CHUNK, channels),
        _matrix(as_index(CHUNK), channels),
        _matrix(as_index(CHUNK), values),
        np.empty(CHUNK),
        np.empty(CHUNK, float32),
        _matrix(layout.key_dim, as_index(_PADDED)),
        _matrix(as_index(CHUNK), as_index(_PADDED)),
        _matrix(as_index(CHUNK), as_index(_PADDED)),
        _matrix(as_index(CHUNK), as_index(_PADDED)),
        _matrix(as_index(CHUNK), dim),
        _matrix(as_index(CHUNK), dim),
        np.arange(VECTORS) * (4 * LANES),
    )


@helper
def step(own: Scratch, layout: StateLayout, member: int, skip: float) -> None:
    """Take the first row of `mixed` through one value head."""
    key_dim, dim, first = layout.key_dim, layout.value_dim, member * layout.key_dim
    q, k = address(own.mixed, (0,)), address(own.mixed, (0, key_dim))
    v = address(own.mixed, (0, 2 * key_dim + member * dim))
    out = address(own.outputs, (0, member * dim))
    decay = float32(np.exp(own.log_decays[0]))
    for at in range(0, dim, RUN):
        known = load(v, 0, 0, RUN)
        for i in range(key_dim if layout.is_delta else 0):
            known = known + _run(own.matrices, first + i, at) * k[i]
        update = (load(v, at, dim, RUN) - known * decay) * own.strengths[0]
        summed = load(v, at, dim, RUN) * float32(skip)
        for i in range(key_dim):
            row = _run(own.matrices, first + i, at) * decay + update * k[i]
            store(address(own.matrices, (first + i, at)), 0, RUN, row)
            summed = summed + row * q[i]
        store(out, at, dim, summed)


@helper
def multiply_keys(own: Scratch, layout: StateLayout, count: int) -> None:
    """Multiply a chunk's keys by its keys and its queries, once for all their value heads."""
    key_dim, zero = layout.key_dim, as_index(0)
    for row in range(count):
        for i in range(key_dim):
            own.keys[i, row] = own.mixed[row, key_dim + i]
    size, adds = (count, key_dim, count), np.bool_(False)
    _product(own.query_products, own.mixed, zero, own.keys, size, own.offsets, adds)
    if layout.is_delta:
        _product(own.key_products, own.mixed, key_dim, own.keys, size, own.offsets, adds)


@helper
def chunk(own: Scratch, layout: StateLayout, member: int, count: int, skip: float) -> None:
    """Take the first rows of `mixed` through one value head."""
    key_dim, dim, zero = layout.key_dim, layout.value_dim, as_index(0)
    matrix, offsets = own.matrices[member * key_dim : (member + 1) * key_dim], own.offsets
    sets, adds = np.bool_(False), np.bool_(True)
    _product(own.sums, own.mixed, zero, matrix, (count, key_dim, dim), offsets, sets)
    if layout.is_delta:
        _product(own.updates, own.mixed, key_dim, matrix, (count, key_dim, dim), offsets, sets)
    for row in range(count):
        values = address(own.mixed, (row, 2 * key_dim + member * dim))
        _prepare_row(own, layout, row, values, float32(skip))
    _product(own.sums, own.weights, zero, own.updates, (count, count, dim), offsets, adds)
    last = own.log_decays[count - 1]
    for row in range(count):
        out = address(own.outputs, (row, member * dim))
        for at in range(0, dim, RUN):
            store(out, at, dim, _run(own.sums, row, at))
        _scale(own.updates, row, dim, float32(np.exp(last - own.log_decays[row])))
    decay = float32(np.exp(last))
    for row in range(key_dim):
        _scale(matrix, row, dim, decay)
    _product(matrix, own.keys, zero, own.updates, (key_dim, count, dim), offsets, adds)


@inline
def _prepare_row(own: Scratch, layout: StateLayout, row: int, values: Pointer, skip: Any) -> None:
    """Solve for U[row], and give the row its weights and the part of O that needs none."""
    weights, dim = address(own.weights, (row,)), layout.value_dim
    for earlier in range(CHUNK):
        weights[earlier] = own.log_decays[row] - own.log_decays[min(earlier, row)]
    store(weights, 0, CHUNK, exp(load(weights, 0, CHUNK, CHUNK)))
    decay = float32(np.exp(own.log_decays[row]))
    for at in range(0, dim, RUN):
        update = value = load(values, at, dim, RUN)
        if layout.is_delta:
            update = update - _run(own.updates, row, at) * decay
            for earlier in range(row):
                factor = weights[earlier] * own.key_products[row, earlier]
                update = update - _run(own.updates, earlier, at) * factor
        store(address(own.updates, (row, at)), 0, RUN, update * own.strengths[row])
        store(address(own.sums, (row, at)), 0, RUN, _run(own.sums, row, at) * decay + value * skip)
    for earlier in range(CHUNK):
        product = own.query_products[row, earlier]
        weights[earlier] = weights[earlier] * product if earlier <= row else 0


@helper
def _product(
    out: Array,
    left: Array,
    first: int,
    right: Array,
    size: tuple[int, int, int],
    offsets: Array,
    adds: Any,
) -> None:
    """Multiply `left`, from its column `first` on, by `right`. `size` is (rows, depth, columns)."""
    (rows, depth, columns), vectors = size, address(offsets, (0,))
    tiles = -(-rows // ROWS)
    for column in range(0, columns, COLUMNS):
        operand = address(right, (0, column)), vectors, vectors  # one run of rows, at offset 0
        for tile in range(tiles):
            row, end = rows * tile // tiles, rows * (tile + 1) // tiles
            target = address(out, (row, column)), out.strides[0]
            source = address(left, (row, first)), left.strides[0]
            extent = end - row, depth, depth, right.strides[0], 0
            multiply(target, source, operand, operand, extent, (target, None, None), adds)


@inline
def _run(matrix: Array, row: int, at: int) -> Any:
    return load(address(matrix, (row, at)), 0, RUN, RUN)


@inline
def _scale(matrix: Array, row: int, dim: int, factor: Any) -> None:
    for at in range(0, dim, RUN):
        store(address(matrix, (row, at)), 0, RUN, _run(matrix, row, at) * factor)


@helper
def _matrix(rows: int, columns: int) -> Array:
    return aligned(rows, columns, float32)


@inline
def _round_up(count: int) -> int:
    return -(-count // _PADDED) * _PADDED
