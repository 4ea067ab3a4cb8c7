"""The model's loop, replayed from a `CpuGraph` whenever the pass has few rows."""

from torch import Tensor

from stage.kernels.base import Attention, Loop
from stage.kernels.cpu.attention import PagedAttention
from stage.kernels.cpu.graph import CpuGraph

_MAX_ROWS = 8  # a graph keeps the activations of every layer, and larger passes gain little


class GraphedLoop:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._graphs: dict[int, CpuGraph] = {}

    def __call__(self, state: Tensor, attention: Attention, /) -> Tensor:
        rows = state.shape[0]
        if rows > _MAX_ROWS:
            return self._loop(state, attention)
        assert isinstance(attention, PagedAttention)
        pages, inputs = attention.pages, (state, attention.metadata)
        if graph := self._graphs.get(rows):
            return graph.replay(*inputs)
        graph = CpuGraph(
            lambda x, metadata: self._loop(x, PagedAttention(pages, metadata)), *inputs
        )
        return self._graphs.setdefault(rows, graph).result
