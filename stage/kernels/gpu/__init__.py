"""The GPU path: cuBLAS for the matmuls, and Triton for all else. No call waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stage.kernels import base
from stage.kernels.gpu import attention, kv_write, metadata, rowwise, sampling


@dataclass(frozen=True)
class TritonKernels:
    dtype: torch.dtype
    device: torch.device
    processors: int  # the GPU's streaming multiprocessors

    def linear(self, weight: Tensor, bias: Tensor | None) -> base.Linear:
        return _Linear(self._to_device(weight), None if bias is None else self._to_device(bias))

    def embedding(self, weight: Tensor) -> base.Embedding:
        return _Linear(self._to_device(weight), None)

    def allocate_pages(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def norm(self, weight: Tensor, eps: float) -> base.Norm:
        return rowwise.RmsNorm(weight.to(self.device), eps, self.dtype)

    def build_attn_metadata(
        self, pool: base.KVPool, spans: Sequence[base.AttentionSpan], rows: int
    ) -> NDArray[np.int32]:
        return metadata.build(pool, spans, rows, self.processors)

    def attention(self, pool: base.KVPool, attn_metadata: Tensor) -> base.Attention:
        return partial(attention.attend, pool, attn_metadata, self.processors)

    def copy_kv(self, pool: base.KVPool, copies: Tensor, layers: int) -> None:
        kv_write.copy_kv(pool, copies, layers)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.silu_and_mul(gate_up)

    def capture(self, loop: base.Loop) -> base.Loop:
        return loop  # `CudaGraphStream` captures whole programs

    def sample(self, logits: Tensor, params: base.SamplingMetadata) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits, params)

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)


@dataclass(frozen=True)
class _Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, /) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def lookup(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight).float()
