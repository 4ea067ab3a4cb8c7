"""A mixture of experts. Rows are grouped by expert, so only chosen experts are read, each once.

A *pair* is a row with one of its experts. All buffers have a row for each pair, so their sizes do
not depend on the choice, and a graph can replay these kernels.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from stage.kernels.adapters import PairDeltas
from stage.kernels.base import LinearKind, Routing
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.linear import PanelLinear
from stage.kernels.cpu.linear.on_vectors import BLOCK_ROWS
from stage.kernels.cpu.linear.panels import Panels
from stage.kernels.cpu.memory import Arena
from stage.kernels.cpu.primitives.jit import Array, Handle, handle, helper
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import narrow, unpack, widen
from stage.kernels.cpu.routing import RoutingArrays, choose
from stage.kernels.cpu.rowwise import activate
from stage.kernels.quantization import Weight


class PanelExperts:
    def __init__(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        routing: Routing,
        activation: LinearKind,
        biases: tuple[Tensor, Tensor] | None,
        deltas: tuple[PairDeltas, PairDeltas] | None,
        dtype: torch.dtype,
        arena: Arena,
    ) -> None:
        self._routing, self._activation, self._deltas = (
            RoutingArrays.of(routing),
            activation,
            deltas,
        )
        kinds = LinearKind.PLAIN if deltas else activation, LinearKind.PLAIN
        stacks: list[Panels] = []
        for expert, pair in enumerate(weights):
            stacks = stacks or [
                Panels(weight, count, kind.is_gated, dtype, arena)
                for weight, kind in zip(pair, kinds, strict=True)
            ]
            for stack, weight in zip(stacks, pair, strict=True):
                stack.store(expert, weight)
        self._up, self._down = (
            PanelLinear(stack, None if bias is None else bias.to(dtype), kind, dtype)
            for stack, bias, kind in zip(stacks, biases or (None, None), kinds, strict=True)
        )

    def __call__(self, x: Tensor, logits: Tensor, /) -> Tensor:
        (rows, hidden), top_k = x.shape, self._routing.top_k
        places, shares = np.empty((rows, top_k), np.intp), np.empty((rows, top_k), float32)
        pairs = rows * top_k
        blocks = np.empty((min(pairs, logits.shape[1] + pairs // BLOCK_ROWS), 3), np.intp)
        grouped, out = torch.empty(pairs, hidden, dtype=x.dtype), torch.empty_like(x)
        # Each pair's row and expert. While a graph is recorded, deltas read them before `_group`.
        sources = (torch.zeros if self._deltas else torch.empty)(2, pairs, dtype=torch.int32)
        choice = handle(sources), places, shares, blocks
        launch(_group, 1, handle(grouped), *choice, handle(x), handle(logits), self._routing)
        inner = self._up(grouped, blocks)
        if self._deltas:
            self._deltas[0](inner, grouped, sources[0], sources[1])
            inner = activate(inner, self._activation)
        outputs = self._down(inner, blocks)
        if self._deltas:
            self._deltas[1](outputs, inner, sources[0], sources[1])
        launch(_combine, rows, handle(out), handle(outputs), places, shares)
        return out


@kernel
def _group(
    thread: Thread,
    grouped_handle: Handle,
    sources_handle: Handle,
    places: Array,
    shares: Array,
    blocks: Array,
    x_handle: Handle,
    logits_handle: Handle,
    routing: RoutingArrays,
) -> None:
    """Choose the experts, and copy each pair's row to its place among those of its expert.

    This is a single task. The blocks that it does not need are left empty.
    """
    grouped, x, logits = unpack(grouped_handle), unpack(x_handle), unpack(logits_handle)
    sources, counts = unpack(sources_handle), np.zeros(logits.shape[1], np.intp)
    for row in range(len(x)):
        choose(places[row], shares[row], logits[row], routing)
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
    blocks[num_blocks:] = 0
    for row in range(len(x)):
        for rank in range(places.shape[1]):
            expert = places[row, rank]
            places[row, rank], free[expert] = free[expert], free[expert] + 1
            sources[0, places[row, rank]], sources[1, places[row, rank]] = row, expert
            target, source = grouped[places[row, rank]], x[row]
            for i in range(len(source)):
                target[i] = source[i]


@kernel
def _combine(
    thread: Thread, out_handle: Handle, outputs_handle: Handle, places: Array, shares: Array
) -> None:
    out, outputs = unpack(out_handle), unpack(outputs_handle)
    for row in claim_tasks(thread):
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
