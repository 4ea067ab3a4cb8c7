"""The tuned CPU path: numba kernels around a tiled product, in vector registers or on AMX."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.kernels import base
from stage.kernels.adapters import AdapterTables, AddDeltas, PairDeltas
from stage.kernels.cpu import adapters, attention, graph, memory, onednn, rowwise, sampling
from stage.kernels.cpu.attention import layout
from stage.kernels.cpu.experts import PanelExperts
from stage.kernels.cpu.graphed_loop import GraphedLoop
from stage.kernels.cpu.linear import HeadLinear, PanelLinear
from stage.kernels.cpu.linear.panels import Panels
from stage.kernels.cpu.primitives import amx
from stage.kernels.cpu.primitives.simd import HAS_BFLOAT16
from stage.kernels.quantization import LazyWeight, Weight, row_blocks, widened


def fastest_dtype() -> Literal["bfloat16", "float32"]:
    return "bfloat16" if HAS_BFLOAT16 or onednn.is_faster(torch.bfloat16) else "float32"


class CpuKernels:
    device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.memory = memory.Arena()
        self._has_amx = amx.serves(dtype)
        self._viewed: tuple[base.KVPool, list[list[layout.Pages]]] | None = None

    def linear(self, weight: Weight, bias: Tensor | None, kind: base.LinearKind) -> base.Linear:
        bias = None if bias is None else bias.to(self.dtype)
        if not (isinstance(weight, Tensor) and onednn.is_faster(self.dtype)):
            return self._panel_linear(weight, bias, kind, self.dtype)
        linear = onednn.OneDnnLinear(weight.to(self.dtype), bias, self.memory)
        return (lambda x: self.activate(linear(x), kind)) if kind.has_activation else linear

    def float32_linear(self, weight: Weight) -> base.Linear:
        return self._panel_linear(widened(weight), None, base.LinearKind.PLAIN, torch.float32)

    def experts(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        routing: base.Routing,
        activation: base.LinearKind,
        biases: tuple[Tensor, Tensor] | None = None,
        deltas: tuple[PairDeltas, PairDeltas] | None = None,
    ) -> base.Experts:
        mixture = count, routing, activation, biases, deltas
        return PanelExperts(weights, *mixture, self.dtype, self.memory)

    def head_linear(self, weights: Sequence[Weight]) -> base.Linear:
        return HeadLinear(weights, self.dtype, self.memory)

    def embedding(self, weight: Weight | LazyWeight) -> base.Embedding:
        panels = Panels(weight[:1], 1, False, self.dtype, self.memory, len(weight))
        for rows in row_blocks(len(weight)):
            panels.store(0, weight[rows], rows.start)
        return PanelLinear(panels, None, base.LinearKind.PLAIN, self.dtype)

    def _panel_linear(
        self, weight: Weight, bias: Tensor | None, kind: base.LinearKind, dtype: torch.dtype
    ) -> PanelLinear:
        panels = Panels(weight, 1, kind.is_gated, dtype, self.memory)
        panels.store(0, weight)
        return PanelLinear(panels, bias, kind, dtype)

    def adapters(self, tables: AdapterTables) -> AddDeltas:
        return adapters.bind(tables)

    def activate(self, x: Tensor, kind: base.LinearKind) -> Tensor:
        return rowwise.activate(x, kind)

    def allocate_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return memory.allocate(shape, dtype)

    def norm(self, weight: Tensor, eps: float, bias: Tensor | None = None) -> base.Norm:
        weight = self.memory.keep(weight, torch.float32)
        return rowwise.Norm(weight, self.memory.keep_any(bias, torch.float32), eps, self.dtype)

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return rowwise.sigmoid_gate(x, logits)

    def build_attn_metadata(
        self, pool: base.KVPool, spans: base.AttentionSpans, rows: int, is_decode: bool
    ) -> NDArray[np.int32]:
        uses_amx = self._has_amx and not is_decode
        return attention.build_metadata(spans, rows, pool.heads // pool.kv_heads, uses_amx)

    def attention(
        self, pool: base.KVPool, metadata: Tensor, is_decode: bool, state_rows: Tensor | None = None
    ) -> base.Attention:
        if self._viewed is None or self._viewed[0] is not pool:
            view, groups = partial(layout.Pages.of, pool, self.dtype), range(len(pool.page_tables))
            self._viewed = pool, [[view(amx, group) for group in groups] for amx in (False, True)]
        uses_amx = self._has_amx and not is_decode
        pages = self._viewed[1][uses_amx]
        return attention.PagedAttention(pages, metadata, uses_amx, pool.states, state_rows)

    def copy_kv(self, pool: base.KVPool, copies: Tensor, layers: int) -> None:
        layout.copy_kv(pool, copies, layers)

    def communicate(self, collective: Callable[..., None], *tensors: Tensor) -> None:
        graph.communicate(collective, tensors)

    def capture(self, loop: base.Loop) -> base.Loop:
        return GraphedLoop(loop)

    def sample(
        self,
        logits: Tensor,
        metadata: base.SamplingMetadata,
        tables: base.SamplingTables,
        kept: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits, metadata, tables, kept)
