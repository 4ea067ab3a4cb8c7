"""The model's loop, from a tape whenever it has few rows."""

from functools import partial

from torch import Tensor

from stage.kernels.base import Attention, Loop
from stage.kernels.cpu.attention import PagedAttention
from stage.kernels.cpu.graph import CpuGraph
from stage.kernels.cpu.primitives.jit import Handle

_MOST_ROWS = 8  # a tape keeps the activations of every layer, and larger passes gain little


class GraphedLoop:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._graphs: dict[int, CpuGraph] = {}

    def __call__(self, state: Tensor, attention: Attention, /) -> Tensor:
        rows = state.shape[0]
        if rows > _MOST_ROWS:
            return self._loop(state, attention)
        assert isinstance(attention, PagedAttention)
        self._attention = attention
        if graph := self._graphs.get(rows):
            return graph.replay(state)
        recorded = partial(attention, run=self._attend)
        self._graphs[rows] = CpuGraph(lambda given: self._loop(given, recorded), state)
        return self._graphs[rows].result

    def _attend(self, out: Handle, qkv: Handle, layer: int) -> None:
        """On the tape in place of the kernels, since each pass has other positions and pages."""
        self._attention.run(out, qkv, layer)
