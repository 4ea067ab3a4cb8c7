"""The tuned CPU path: prepacked matmuls, and numba for everything else."""

import torch
from torch import Tensor

from stage.kernels.base import Attention, Draws, KVPool, Linear, Norm, Ragged
from stage.kernels.cpu import attention, linear, rowwise, sampling


class CpuKernels:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return linear.prepack(weight, bias, self.dtype)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return rowwise.RmsNorm(weight, eps, self.dtype)

    def attention(self, pool: KVPool, ragged: Ragged, heads: int) -> Attention:
        return attention.PagedAttention(pool, ragged, heads)

    def gated(self, gate_up: Tensor) -> Tensor:
        return rowwise.gated(gate_up)

    def sample(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits, draws)
