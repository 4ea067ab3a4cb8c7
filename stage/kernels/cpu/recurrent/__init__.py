"""Recurrent layers, in one kernel. A task is one span with one key head and its value heads.

A task gathers its share of the state into scratch memory, and scatters it to the pages whenever a
row asks for that. A span that keeps only its last state is taken in chunks, and others row by row.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from stage.kernels import states
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.primitives.jit import Array, Handle, Pointer, array, handle, helper, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import address, unpack, widen
from stage.kernels.cpu.primitives.softmax import silu
from stage.kernels.cpu.primitives.vector import load, store, total
from stage.kernels.cpu.recurrent import scan
from stage.kernels.cpu.recurrent.scan import CHUNK, RUN, Scratch
from stage.kernels.cpu.rowwise import normalise
from stage.kernels.states import (
    FIRST_ROW,
    IS_START,
    LENGTH,
    NO_BLOCK,
    NO_ROW,
    SLOT,
    SOURCE,
    TARGET,
    UNIT_EPS,
    StateLayout,
)

_LINEAR_STEP = 20  # beyond which softplus is its argument


class _Weights(NamedTuple):
    """A `RecurrentSpec` as the kernel takes it."""

    conv_weight: Array
    conv_bias: Array
    log_decay: Array
    step_bias: Array
    skip: Array
    norm_weight: Array
    eps: float


def recur(
    pool: states.StatePool,
    state_rows: Tensor,
    projected: Tensor,
    rates: Tensor,
    layer: int,
    spec: states.RecurrentSpec,
) -> Tensor:
    shape, rows = pool.layout.shape, projected.shape[0]
    out = torch.empty(rows, shape.value_heads * shape.value_dim, dtype=projected.dtype)
    handles = handle(out), handle(projected), handle(rates)
    stored = array(state_rows), array(pool.words), array(pool.tables), pool.layout, layer
    weights = _Weights._make([*map(array, spec[:-1]), spec.eps])
    launch(_recur, rows * shape.key_heads, *handles, *stored, weights)
    return out


@kernel
def _recur(
    thread: Thread,
    out_handle: Handle,
    projected_handle: Handle,
    rates_handle: Handle,
    state_rows: Array,
    words: Array,
    tables: Array,
    layout: StateLayout,
    layer: int,
    weights: _Weights,
) -> None:
    out, projected, rates = unpack(out_handle), unpack(projected_handle), unpack(rates_handle)
    own = scan.allocate(layout)
    for task in claim_tasks(thread):
        span, head = divmod(task, layout.shards * layout.key_heads)
        first = state_rows[span, FIRST_ROW]
        if first == NO_ROW:
            continue
        described, end = state_rows[first], first + state_rows[first, LENGTH]
        blocks, size = tables[described[SLOT]], CHUNK if described[TARGET] == NO_BLOCK else 1
        if described[IS_START]:
            own.matrices[:], own.window[:] = 0, 0
        else:
            _move_state(own, words, blocks[described[SOURCE]], layout, layer, head, False)
        for row in range(first, end, size):
            count = min(size, end - row)
            _convolve(own, projected, weights, layout, head, row, count)
            _scan(own, rates, weights, layout, head, row, count)
            _gated_norm(out, own, projected, weights, layout, head, row, count)
            target = state_rows[row + count - 1, TARGET]
            if target != NO_BLOCK:
                _move_state(own, words, blocks[target], layout, layer, head, True)


@helper
def _move_state(
    own: Scratch, words: Array, pages: Array, layout: StateLayout, layer: int, head: int, saves: Any
) -> None:
    """Copy a key head's matrices and last inputs from their pages, or to them."""
    shard, head = divmod(head, layout.key_heads)
    dim, rows, width = layout.value_dim, layout.group * layout.key_dim, own.window.shape[1]
    first = layer * layout.layer_words
    history = first + layout.key_heads * rows * dim
    for row in range(rows + layout.taps - 1):
        if row < rows:
            near, count = address(own.matrices, (row,)), dim
            word = first + (head * rows + row) * dim
        else:
            near, count = address(own.window, (row - rows,)), width
            word = history + ((row - rows) * layout.key_heads + head) * width
        done = 0
        while done < count:
            page, within = divmod(word + done, layout.run_words)
            far = address(words, (pages[page], shard * layout.part_words + within - done))
            stop = min(count, done + layout.run_words - within)
            _copy(far if saves else near, near if saves else far, done, stop)
            done = stop


@inline
def _copy(target: Pointer, source: Pointer, start: int, stop: int) -> None:
    for at in range(start, stop, RUN):
        store(target, at, stop, load(source, at, stop, RUN))


@helper
def _convolve(
    own: Scratch,
    projected: Array,
    weights: _Weights,
    layout: StateLayout,
    head: int,
    first: int,
    count: int,
) -> None:
    """Give `mixed` these rows' q, k and v, and leave the last inputs at the window's start."""
    window, width, earlier = own.window, own.window.shape[1], layout.taps - 1
    bias = address(weights.conv_bias, (head * width,))
    for row in range(count):
        raw, mixed = address(projected, (first + row, head * width)), address(own.mixed, (row,))
        _copy(address(window, (earlier + row,)), raw, 0, width)
        for at in range(0, width, RUN):
            summed = load(bias, at, width, RUN)
            for tap in range(layout.taps):
                factors = load(address(weights.conv_weight, (tap, head * width)), at, width, RUN)
                summed = summed + factors * load(address(window, (row + tap,)), at, width, RUN)
            store(mixed, at, width, silu(summed))
        if layout.is_delta:
            _scale_to(mixed, 0, layout.key_dim, layout.key_dim**-0.5)
            _scale_to(mixed, layout.key_dim, 2 * layout.key_dim, 1.0)
    for row in range(earlier):
        _copy(address(window, (row,)), address(window, (count + row,)), 0, width)


@inline
def _scale_to(x: Pointer, start: int, stop: int, length: float) -> None:
    squares = load(x, 0, 0, RUN)
    for at in range(start, stop, RUN):
        squares = squares + load(x, at, stop, RUN) * load(x, at, stop, RUN)
    scale = float32(length / np.sqrt(total(squares) + UNIT_EPS))
    for at in range(start, stop, RUN):
        store(x, at, stop, load(x, at, stop, RUN) * scale)


@helper
def _scan(
    own: Scratch,
    rates: Array,
    weights: _Weights,
    layout: StateLayout,
    head: int,
    first: int,
    count: int,
) -> None:
    """Take these rows through each value head of a key head."""
    if count > 1:
        scan.multiply_keys(own, layout, count)
    for member in range(layout.group):
        index, log_decay = head * layout.group + member, 0.0
        for row in range(count):
            step = np.float64(widen(rates[first + row, index]) + weights.step_bias[index])
            step = step if step > _LINEAR_STEP else np.log1p(np.exp(step))
            log_decay += weights.log_decay[index] * step
            if layout.is_delta:
                step = 1 / (1 + np.exp(-widen(rates[first + row, len(weights.skip) + index])))
            own.log_decays[row], own.strengths[row] = log_decay, step
        if count > 1:
            scan.chunk(own, layout, member, count, weights.skip[index])
        else:
            scan.step(own, layout, member, weights.skip[index])


@helper
def _gated_norm(
    out: Array,
    own: Scratch,
    projected: Array,
    weights: _Weights,
    layout: StateLayout,
    head: int,
    first: int,
    count: int,
) -> None:
    """The delta rule normalises each value head and then gates. Mamba gates, then normalises."""
    dim, width = layout.value_dim, own.outputs.shape[1]
    for row in range(count):
        x, target = address(own.outputs, (row,)), address(out, (first + row, head * width))
        gates = address(projected, (first + row, len(weights.conv_bias) + head * width))
        for start in range(0, width if layout.is_delta else 0, dim):
            part = address(own.outputs, (row, start))
            factors = address(weights.norm_weight, (head * width + start,))
            normalise(part, part, factors, dim, weights.eps)
        for at in range(0, width, RUN):
            store(x, at, width, load(x, at, width, RUN) * silu(load(gates, at, width, RUN)))
        if not layout.is_delta:
            normalise(x, x, address(weights.norm_weight, (head * width,)), width, weights.eps)
        _copy(target, x, 0, width)
