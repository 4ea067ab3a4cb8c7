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
        # The keys are the rows and the attention kernel. The most recently used comes last.
        self._graphs = OrderedDict[tuple[int, bool], CpuGraph]()

    def __call__(self, state: Tensor, attention: Attention, /) -> Tensor:
        assert isinstance(attention, PagedAttention)
        key = rows, _ = state.shape[0], attention.uses_amx
        is_recurring, self._last_rows = rows <= FEW_ROWS or rows == self._last_rows, rows
        if graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            return graph.replay(state, attention.metadata)
        if rows > self._max_rows or not is_recurring:
            return self._loop(state, attention)
        while sum(kept for kept, _ in self._graphs) + rows > _KEPT * self._max_rows:
            self._graphs.popitem(last=False)

        def loop(x: Tensor, metadata: Tensor) -> Tensor:
            return self._loop(x, attention._replace(metadata=metadata))

        self._graphs[key] = CpuGraph(loop, self._memory, state, attention.metadata)
        return self._graphs[key].result
