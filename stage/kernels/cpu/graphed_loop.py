"""The model's loop, replayed from a `CpuGraph` for each number of rows that keeps coming."""

import math
from collections import OrderedDict

from torch import Tensor

from stage.kernels.base import Attention, Loop
from stage.kernels.cpu.attention import PagedAttention
from stage.kernels.cpu.graph import DRY_RUN, CpuGraph, GraphMemory

_FEW_ROWS, _MANY_ROWS = 8, 512
_HELD_BYTES = 2**25  # by all large graphs together, and at most as much by the small ones


class GraphedLoop:
    """A pass is recorded if it has few rows, or as many as the last, as a prompt's chunks do.

    A loop with torch operations holds far more memory for each row, so it gets fewer graphs.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self._memory = loop, GraphMemory()
        self._last_rows = self._room = 0  # `_room` is the rows that `_HELD_BYTES` allows
        self._small: dict[bool, list[CpuGraph]] = {}  # for each attention kernel
        self._large = OrderedDict[tuple[int, bool], CpuGraph]()  # the latest used comes last

    def __call__(self, state: Tensor, attention: Attention, /) -> Tensor:
        assert isinstance(attention, PagedAttention)
        graph = None if DRY_RUN.get() else self._graph_for(state, attention)
        return graph.replay(*_inputs(state, attention)) if graph else self._loop(state, attention)

    def _graph_for(self, state: Tensor, attention: PagedAttention) -> CpuGraph | None:
        key = rows, kernel = state.shape[0], attention.uses_amx
        is_recurring, self._last_rows = rows == self._last_rows, rows
        if kernel not in self._small:  # all in the warm-up, since each takes as long as a step
            first = self._record(1, state, attention)
            self._room = _HELD_BYTES // first.held_bytes
            sizes = range(2, min(_FEW_ROWS, math.isqrt(self._room)) + 1)
            self._small[kernel] = [first, *(self._record(n, state, attention) for n in sizes)]
        if rows <= len(self._small[kernel]):
            return self._small[kernel][rows - 1]
        if key in self._large:
            self._large.move_to_end(key)
        elif is_recurring and rows <= min(_MANY_ROWS, self._room):
            while sum(kept for kept, _ in self._large) + rows > self._room:
                self._large.popitem(last=False)
            self._large[key] = self._record(rows, state, attention)
        return self._large.get(key)

    def _record(self, rows: int, like: Tensor, attention: PagedAttention) -> CpuGraph:
        def loop(state: Tensor, metadata: Tensor, state_rows: Tensor | None = None) -> Tensor:
            return self._loop(state, attention._replace(metadata=metadata, state_rows=state_rows))

        inputs = (each.new_zeros(rows, each.shape[1]) for each in _inputs(like, attention))
        return CpuGraph(loop, self._memory, *inputs)


def _inputs(state: Tensor, attention: PagedAttention) -> list[Tensor]:
    return [each for each in (state, attention.metadata, attention.state_rows) if each is not None]
