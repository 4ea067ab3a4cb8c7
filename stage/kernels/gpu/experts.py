"""A mixture of experts, with every choice made on the device, so that a graph can hold it.

A *pair* is a row with one of its experts, and is numbered `row * top_k + rank`. Each expert lists
its pairs. A program of the matmul then takes one block of one expert's outputs for all those pairs,
or ends at once if there are none. So only chosen experts are read, each once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.base import GATE_CURVES, LinearKind, Routing
from stage.kernels.gpu.jit import INFINITY, LaunchContext, cdiv, kernel, next_power_of_2
from stage.kernels.gpu.rowwise import gated
from stage.kernels.gpu.weights import DeviceWeight, load_block, load_weights

_BLOCK = 1024  # of pairs to search, or of a row's elements to add up
_FEW_PAIRS, _MANY_PAIRS = 16, 64  # that a program multiplies at a time


class ExpertTile(NamedTuple):
    outputs: int
    input_bytes: int
    stages: int


TILES = ExpertTile(32, 256, stages=4), ExpertTile(64, 128, stages=4), ExpertTile(128, 128, stages=3)


@dataclass(frozen=True, eq=False)
class Experts:
    context: LaunchContext
    count: int
    gate_up: DeviceWeight  # each expert's is [2 * width, hidden]
    down: DeviceWeight  # and [hidden, width]
    routing: Routing
    activation: LinearKind

    @property
    def row_classes(self) -> tuple[int, int]:
        """A number of rows that gives an expert few pairs, and one that gives it many."""
        return 1, 2 * _FEW_PAIRS * self.count // self.routing.top_k

    def operation(self, rows: int) -> str:
        shape = f"{self.routing.top_k} of {self.count} {self.activation} experts"
        shape += f" of {self.gate_up.description} and {self.down.description}"
        return f"mixture of {shape} for {self._pairs_at_a_time(rows)} pairs at a time"

    def __call__(self, x: Tensor, logits: Tensor, /) -> Tensor:
        assert x.is_contiguous() and logits.is_contiguous()
        (rows, count), (top_k, is_normalised), hidden = logits.shape, self.routing, x.shape[1]
        chosen, members, sizes = (
            x.new_empty(shape, dtype=torch.int32) for shape in ((rows, top_k), (count, rows), count)
        )
        shares, out = x.new_empty(rows, top_k, dtype=torch.float32), torch.empty_like(x)
        _route[(rows,)](chosen, shares, logits, count, next_power_of_2(count), top_k, is_normalised)
        _list_pairs[(count,)](members, sizes, chosen, rows, top_k, _BLOCK)
        inner = self._multiply(x, self.gate_up, members, sizes, is_first=True)
        outputs = self._multiply(inner, self.down, members, sizes, is_first=False)
        _combine[rows, cdiv(hidden, _BLOCK)](out, outputs, shares, hidden, top_k, _BLOCK)
        return out

    def _pairs_at_a_time(self, rows: int) -> int:
        is_few = rows * self.routing.top_k <= _FEW_PAIRS * self.count // 2 or rows <= _FEW_PAIRS
        return _FEW_PAIRS if is_few else _MANY_PAIRS

    def _multiply(
        self, x: Tensor, weights: DeviceWeight, members: Tensor, sizes: Tensor, is_first: bool
    ) -> Tensor:
        lanes, rows = weights.shape[0], members.shape[1]
        tile, outputs = self.context.chosen(self.operation(rows), TILES), lanes // (1 + is_first)
        out = x.new_empty(rows * self.routing.top_k, outputs)
        _expert_matmul[cdiv(lanes, tile.outputs), self.count](
            *(out, x, members, sizes, rows, outputs),
            **weights.arguments,
            PAIRS_PER_INPUT=self.routing.top_k if is_first else 1,
            CURVE=GATE_CURVES[self.activation] if is_first else None,
            BLOCK_PAIRS=self._pairs_at_a_time(rows),
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_INPUTS=tile.input_bytes // x.itemsize,
            num_stages=tile.stages,
        )
        return out


@kernel
def _route(
    chosen: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_NORMALISED: tl.constexpr,
) -> None:
    """Even a row of NaN, which padding may be, gets experts that differ. Its shares are NaN."""
    row, expert = tl.program_id(0), tl.arange(0, PADDED)
    values = tl.load(logits + row * COUNT + expert, expert < COUNT, -INFINITY).to(tl.float32)
    scores = tl.where(values == values, values, -INFINITY)
    ranks = tl.where(expert < COUNT, TOP_K, -1)  # TOP_K until an expert is chosen
    for rank in range(TOP_K):
        is_free = ranks == TOP_K
        top = tl.max(tl.where(is_free, scores, -INFINITY), axis=0)
        best = tl.min(tl.where(is_free & (scores == top), expert, PADDED), axis=0)
        ranks = tl.where(expert == best, rank, ranks)
    is_chosen, weights = (ranks >= 0) & (ranks < TOP_K), tl.exp(values - tl.max(scores, axis=0))
    weights /= tl.sum(weights, axis=0)
    if IS_NORMALISED:
        weights /= tl.sum(tl.where(is_chosen, weights, 0), axis=0)
    tl.store(chosen + row * TOP_K + ranks, expert, is_chosen)
    tl.store(shares + row * TOP_K + ranks, weights, is_chosen)


@kernel
def _list_pairs(
    members: tl.tensor,
    sizes: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, size = tl.program_id(0), tl.full((), 0, tl.int32)
    for first in range(0, rows * TOP_K, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_own = (tl.load(chosen + pair, pair < rows * TOP_K, -1) == expert).to(tl.int32)
        tl.store(members + expert * rows + size + tl.cumsum(is_own, axis=0) - 1, pair, is_own == 1)
        size += tl.sum(is_own, axis=0)
    tl.store(sizes + expert, size)


@kernel
def _expert_matmul(
    out: tl.tensor,
    x: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    weight: tl.tuple,
    lanes: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    CURVE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 1 if CURVE is None else 2
    lane = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    expert = tl.program_id(1)
    column = tl.program_id(0) * (BLOCK_OUTPUTS // STEP) + tl.arange(0, BLOCK_OUTPUTS // STEP)
    size = tl.load(sizes + expert)
    for first in range(0, size, BLOCK_PAIRS):
        index = first + tl.arange(0, BLOCK_PAIRS)[:, None]
        pair = tl.load(members + expert * rows + index, index < size, 0).to(tl.int64)
        acc = tl.full((BLOCK_OUTPUTS, BLOCK_PAIRS), 0, tl.float32)
        for at in range(0, inputs, BLOCK_INPUTS):
            left = load_weights(
                weight, expert, lane, at, lanes, inputs, width, FORMAT, STEP, BLOCK_INPUTS
            )
            sources = x + pair // PAIRS_PER_INPUT * inputs
            right = load_block(sources, index < size, at, inputs, BLOCK_INPUTS)
            acc = tl.dot(left.to(right.dtype), tl.trans(right), acc, input_precision="ieee")
        result = tl.trans(acc).to(out.dtype.element_ty)
        if CURVE is not None:
            gate, up = tl.split(tl.reshape(result, (BLOCK_PAIRS, BLOCK_OUTPUTS // 2, 2)))
            result = gated(gate, up, CURVE).to(out.dtype.element_ty)
        is_stored = (index < size) & (column < outputs)[None, :]
        tl.store(out + pair * outputs + column[None, :], result, is_stored)


@kernel
def _combine(
    out: tl.tensor,
    outputs: tl.tensor,
    shares: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        output = tl.load(outputs + (row * TOP_K + rank) * WIDTH + column, column < WIDTH, 0)
        total += tl.load(shares + row * TOP_K + rank) * output.to(tl.float32)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
