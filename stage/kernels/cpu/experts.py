"""A mixture of experts. Rows are grouped by expert, so only chosen experts are read, each once.

A *pair* is a row with one of its experts. All buffers have a row for each pair, so their sizes do
not depend on the choice, and a graph can replay these kernels.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from stage.kernels.base import LinearKind, Routing
from stage.kernels.cpu import memory
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.linear import (
    BLOCK_ROWS,
    as_left_operand,
    as_panels,
    multiply_panel,
    panel_operands,
)
from stage.kernels.cpu.primitives.jit import Array, Handle, handle, helper, kernel, serial_kernel
from stage.kernels.cpu.primitives.simd import narrow, unpack, widen
from stage.kernels.cpu.primitives.tasks import claim, divide
from stage.kernels.cpu.primitives.tile import COLUMNS
from stage.kernels.cpu.rowwise import act_and_mul


class _StackedLinear:
    """The same matmul of every expert, with their panels end to end."""

    def __init__(self, first: Tensor, count: int, dtype: torch.dtype) -> None:
        like, self._outputs, self._dtype = as_panels(first, dtype), len(first), dtype
        self._panels = memory.allocate((count, *like.shape), like.dtype)
        self._operands = panel_operands(self._panels.flatten(0, 1))
        self._width, self._depth = len(like) * COLUMNS, like.shape[1] * like.shape[3]

    def store(self, expert: int, weight: Tensor) -> None:
        self._panels[expert] = as_panels(weight, self._dtype)

    def __call__(self, x: Tensor, blocks: Array) -> Tensor:
        x = as_left_operand(x, self._dtype, self._depth)
        out = torch.empty(x.shape[0], self._width, dtype=self._dtype)
        launch(_grouped_matmul, handle(out), handle(x), blocks, *self._operands)
        return out[:, : self._outputs].contiguous() if self._outputs < self._width else out


class PanelExperts:
    def __init__(
        self,
        weights: Iterable[tuple[Tensor, Tensor]],
        count: int,
        routing: Routing,
        activation: LinearKind,
        dtype: torch.dtype,
    ) -> None:
        self._routing, self._activation = routing, activation
        self._matmuls: list[_StackedLinear] = []
        for expert, pair in enumerate(weights):
            self._matmuls = self._matmuls or [_StackedLinear(each, count, dtype) for each in pair]
            for matmul, weight in zip(self._matmuls, pair, strict=True):
                matmul.store(expert, weight)

    def __call__(self, x: Tensor, logits: Tensor, /) -> Tensor:
        (rows, hidden), (top_k, is_normalised), (up, down) = x.shape, self._routing, self._matmuls
        places, shares = np.empty((rows, top_k), np.intp), np.empty((rows, top_k), float32)
        blocks = np.empty((rows * top_k + 1, 3), np.intp)
        grouped, out = torch.empty(rows * top_k, hidden, dtype=x.dtype), torch.empty_like(x)
        launch(
            _group,
            handle(grouped),
            places,
            shares,
            blocks,
            handle(x),
            handle(logits),
            is_normalised,
        )
        outputs = down(act_and_mul(up(grouped, blocks), self._activation), blocks)
        launch(_combine, handle(out), handle(outputs), places, shares)
        return out


@serial_kernel
def _group(
    grouped_handle: Handle,
    places: Array,
    shares: Array,
    blocks: Array,
    x_handle: Handle,
    logits_handle: Handle,
    is_normalised: bool,
) -> None:
    """Choose the experts, and copy each pair's row to its place among those of its expert.

    Each block is (expert, first pair, end of its pairs). The last entry holds their number.
    """
    grouped, x, logits = unpack(grouped_handle), unpack(x_handle), unpack(logits_handle)
    counts = np.zeros(logits.shape[1], np.intp)
    for row in range(len(x)):
        _choose(places[row], shares[row], logits[row], is_normalised)
        for expert in places[row]:
            counts[expert] += 1
    free, num_blocks, first = np.empty_like(counts), 0, 0
    for expert in range(len(counts)):
        count, parts, free[expert] = counts[expert], -(-counts[expert] // BLOCK_ROWS), first
        for part in range(parts):
            blocks[num_blocks, 0], blocks[num_blocks, 1] = expert, first + count * part // parts
            blocks[num_blocks, 2] = first + count * (part + 1) // parts
            num_blocks += 1
        first += count
    blocks[-1, 0] = num_blocks
    for row in range(len(x)):
        for rank in range(places.shape[1]):
            expert = places[row, rank]
            places[row, rank], free[expert] = free[expert], free[expert] + 1
            target, source = grouped[places[row, rank]], x[row]
            for i in range(len(source)):
                target[i] = source[i]


@helper
def _choose(chosen: Array, shares: Array, logits: Array, is_normalised: bool) -> None:
    """Even a row of NaN gets experts that differ, and its shares are NaN."""
    is_taken, total, kept = np.zeros(len(logits), np.bool_), float32(0), float32(0)
    for rank in range(len(chosen)):
        best = -1
        for expert in range(len(logits)):
            if not is_taken[expert] and (best < 0 or widen(logits[expert]) > widen(logits[best])):
                best = expert
        chosen[rank], is_taken[best] = best, True
    top = widen(logits[chosen[0]])
    for expert in range(len(logits)):
        total += np.exp(widen(logits[expert]) - top)
    for rank in range(len(chosen)):
        shares[rank] = np.exp(widen(logits[chosen[rank]]) - top) / total
        kept += shares[rank]
    for rank in range(len(chosen) if is_normalised else 0):
        shares[rank] /= kept


@kernel
def _grouped_matmul(
    out_handle: Handle, x_handle: Handle, blocks: Array, panels: Array, steps: Array, vectors: Array
) -> None:
    out, x = unpack(out_handle), unpack(x_handle)
    runs = divide(blocks[-1, 0] * (out.shape[1] // COLUMNS))
    for thread in prange(len(runs)):
        _multiply_groups(runs, thread, blocks, out, x, panels, steps, vectors)


@helper
def _multiply_groups(
    runs: Array,
    thread: int,
    blocks: Array,
    out: Array,
    x: Array,
    panels: Array,
    steps: Array,
    vectors: Array,
) -> None:
    """Claim and compute tasks until none is left. A task is one block times one of its panels."""
    each, last_block = out.shape[1] // COLUMNS, blocks[-1, 0] - 1
    while True:
        task = claim(runs, thread)
        if task < 0:
            return
        (block, own), (next_block, next_own) = divmod(task, each), divmod(task + 1, each)
        panel = blocks[block, 0] * each + own
        following = blocks[min(next_block, last_block), 0] * each + next_own
        rows = blocks[block, 1], blocks[block, 2]
        multiply_panel(out, x, rows, own * COLUMNS, panels, panel, following, steps, vectors)


@kernel
def _combine(out_handle: Handle, outputs_handle: Handle, places: Array, shares: Array) -> None:
    out, outputs = unpack(out_handle), unpack(outputs_handle)
    for row in prange(len(out)):
        _add_up(out[row], outputs, places[row], shares[row])


@helper
def _add_up(out: Array, outputs: Array, places: Array, shares: Array) -> None:
    total = np.zeros(len(out), float32)
    for rank in range(len(places)):
        output, share = outputs[places[rank]], shares[rank]
        for i in range(len(out)):
            total[i] += share * widen(output[i])
    for i in range(len(out)):
        out[i] = narrow(total[i], out)
