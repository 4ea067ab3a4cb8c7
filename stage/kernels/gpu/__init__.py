"""The GPU path: cuBLAS for the matmuls, and Triton for all else. No call waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stage.kernels.base import (
    Attention,
    AttentionSpan,
    Embedding,
    KVPool,
    Linear,
    Loop,
    Norm,
    SamplingMetadata,
)
from stage.kernels.gpu import attention, kv_write, metadata, rowwise, sampling


@dataclass(frozen=True)
class TritonKernels:
    dtype: torch.dtype
    device: torch.device
    processors: int  # the GPU's streaming multiprocessors

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return _Matrix(self._moved(weight), None if bias is None else self._moved(bias))

    def embedding(self, weight: Tensor) -> Embedding:
        return _Matrix(self._moved(weight), None)

    def allocate_pages(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return rowwise.RmsNorm(weight.to(self.device), eps, self.dtype)

    def build_attn_metadata(
        self, pool: KVPool, spans: Sequence[AttentionSpan], rows: int
    ) -> NDArray[np.int32]:
        return metadata.build(pool, spans, rows, self.processors)

    def attention(self, pool: KVPool, attn_metadata: Tensor) -> Attention:
        return partial(attention.attend, pool, attn_metadata, self.processors)

    def copy_kv(self, pool: KVPool, copies: Tensor, layers: int) -> None:
        kv_write.copy_kv(pool, copies, layers)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.silu_and_mul(gate_up)

    def capture(self, loop: Loop) -> Loop:
        return loop  # the device's queue captures whole programs

    def sample(self, logits: Tensor, params: SamplingMetadata) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits, params)

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)


@dataclass(frozen=True)
class _Matrix:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, /) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def lookup(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight).float()
