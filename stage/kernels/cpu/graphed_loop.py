"""The model's loop, replayed from a `CpuGraph` for each number of rows that keeps coming."""

from collections import OrderedDict

from torch import Tensor

from stage.kernels.base import Attention, Loop
from stage.kernels.cpu.attention import PagedAttention
from stage.kernels.cpu.graph import CpuGraph, GraphMemory

FEW_ROWS, MANY_ROWS = 8, 512
_KEPT = 5  # times `max_rows`, in all graphs together, since each keeps its input and its output


class GraphedLoop:
    """A pass is recorded if it has few rows, or as many as the last, as a prompt's chunks do."""

    def __init__(self, loop: Loop, max_rows: int) -> None:
        self._loop, self._max_rows, self._memory, self._last_rows = loop, max_rows, GraphMemory(), 0
        self._small: dict[bool, list[CpuGraph]] = {}  # for each attention kernel
        self._large = OrderedDict[tuple[int, bool], CpuGraph]()  # the latest used comes last

    def __call__(self, state: Tensor, attention: Attention, /) -> Tensor:
        assert isinstance(attention, PagedAttention)
        graph = self._graph_for(state, attention)
        return graph.replay(state, attention.metadata) if graph else self._loop(state, attention)

    def _graph_for(self, state: Tensor, attention: PagedAttention) -> CpuGraph | None:
        key = rows, kernel = state.shape[0], attention.uses_amx
        is_recurring, self._last_rows = rows == self._last_rows, rows
        if rows <= FEW_ROWS:
            if kernel not in self._small:  # all in the warm-up, since each takes as long as a step
                sizes = range(1, FEW_ROWS + 1)
                self._small[kernel] = [self._record(size, state, attention) for size in sizes]
            return self._small[kernel][rows - 1]
        if key in self._large:
            self._large.move_to_end(key)
        elif is_recurring and rows <= self._max_rows:
            while sum(kept for kept, _ in self._large) + rows > _KEPT * self._max_rows:
                self._large.popitem(last=False)
            self._large[key] = self._record(rows, state, attention)
        return self._large.get(key)

    def _record(self, rows: int, like: Tensor, attention: PagedAttention) -> CpuGraph:
        def loop(state: Tensor, metadata: Tensor) -> Tensor:
            return self._loop(state, attention._replace(metadata=metadata))

        inputs = (each.new_zeros(rows, each.shape[1]) for each in (like, attention.metadata))
        return CpuGraph(loop, self._memory, *inputs)
