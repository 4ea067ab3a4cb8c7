"""The tuned CPU path: numba kernels around one register-tiled product."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.kernels.base import (
    Attention,
    Draws,
    Embedding,
    KVPool,
    Linear,
    Loop,
    Norm,
    Place,
    tabulate,
)
from stage.kernels.cpu import attention, layout, memory, onednn, rowwise, sampling
from stage.kernels.cpu.graphed_loop import ReplayedLoop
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

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        bias = None if bias is None else bias.to(self.dtype, copy=True)
        if onednn.is_faster(self.dtype):
            return onednn.OneDnnLinear(weight.to(self.dtype), bias)
        return PanelLinear(weight, bias, self.dtype, self._arena)

    def embedding(self, weight: Tensor) -> Embedding:
        return PanelLinear(weight, None, self.dtype, self._arena)

    def pages(self, shape: tuple[int, ...]) -> Tensor:
        return memory.allocate(shape, self.dtype)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return rowwise.RmsNorm(weight, eps, self.dtype)

    def plan(self, pool: KVPool, places: Sequence[Place], rows: int) -> NDArray[np.int32]:
        return tabulate(places)

    def attention(self, pool: KVPool, plan: Tensor) -> Attention:
        return attention.PagedAttention(pool, plan)

    def repeat(self, pool: KVPool, copies: Tensor, layers: int) -> None:
        layout.repeat(pool.pages, copies, layers)

    def gated(self, gate_up: Tensor) -> Tensor:
        return rowwise.gated(gate_up)

    def capture(self, loop: Loop) -> Loop:
        return ReplayedLoop(loop)

    def sample(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits, draws)
