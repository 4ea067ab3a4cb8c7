"""The tuned CPU path: numba kernels around one register-tiled product."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.kernels import base
from stage.kernels.cpu import attention, layout, memory, onednn, rowwise, sampling
from stage.kernels.cpu.experts import PanelExperts
from stage.kernels.cpu.graphed_loop import GraphedLoop
from stage.kernels.cpu.linear import PanelLinear
from stage.kernels.cpu.primitives import tile


def fastest_dtype() -> Literal["bfloat16", "float32"]:
    is_native = tile.left_type(torch.bfloat16) == torch.bfloat16 or onednn.is_faster(torch.bfloat16)
    return "bfloat16" if is_native else "float32"


class CpuKernels:
    device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._arena = memory.Arena()

    def linear(self, weight: Tensor, bias: Tensor | None, kind: base.LinearKind) -> base.Linear:
        bias = None if bias is None else bias.to(self.dtype, copy=True)
        linear: base.Linear
        if onednn.is_faster(self.dtype):
            linear = onednn.OneDnnLinear(weight.to(self.dtype), bias)
        else:
            linear = PanelLinear(weight, bias, self.dtype, self._arena)
        if kind.is_gated:
            return lambda x: rowwise.act_and_mul(linear(x), kind)
        return linear

    def experts(
        self,
        weights: Iterable[tuple[Tensor, Tensor]],
        count: int,
        routing: base.Routing,
        activation: base.LinearKind,
    ) -> base.Experts:
        return PanelExperts(weights, count, routing, activation, self.dtype)

    def embedding(self, weight: Tensor) -> base.Embedding:
        return PanelLinear(weight, None, self.dtype, self._arena)

    def allocate_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return memory.allocate(shape, dtype)

    def norm(self, weight: Tensor, eps: float) -> base.Norm:
        return rowwise.RmsNorm(weight, eps, self.dtype)

    def build_attn_metadata(
        self, pool: base.KVPool, spans: base.AttentionSpans, rows: int, is_decode: bool
    ) -> NDArray[np.int32]:
        return spans

    def attention(self, pool: base.KVPool, spans: Tensor, is_decode: bool) -> base.Attention:
        return attention.PagedAttention(pool, spans)

    def copy_kv(self, pool: base.KVPool, copies: Tensor, layers: int) -> None:
        layout.copy_kv(pool.pages, copies, layers)

    def capture(self, loop: base.Loop) -> base.Loop:
        return GraphedLoop(loop)

    def sample(
        self, logits: Tensor, metadata: base.SamplingMetadata, tables: base.SamplingTables
    ) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits.float(), metadata, tables)
