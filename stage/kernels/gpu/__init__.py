"""The GPU path: Triton kernels and cuBLAS. No call waits for the device.

Each operation has several candidates. `trials` says how they are checked and timed.
"""

from collections.abc import Callable, Iterable
from functools import partial
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.kernels import base
from stage.kernels.gpu import attention, experts, kv_write, matmul, metadata, rowwise, sampling
from stage.kernels.gpu.jit import LaunchContext
from stage.kernels.gpu.weights import DeviceWeight
from stage.kernels.quantization import Weight


class TritonKernels:
    def __init__(self, dtype: torch.dtype, context: LaunchContext) -> None:
        self.dtype, self.device, self.context = dtype, context.device, context
        # The layers that are in use, whose shapes are the ones to tune.
        self.linears: WeakSet[matmul.Linear] = WeakSet()
        self.embeddings: WeakSet[matmul.Linear] = WeakSet()
        self.mixtures: WeakSet[experts.Experts] = WeakSet()
        self.norms: WeakSet[rowwise.RmsNorm] = WeakSet()

    def linear(self, weight: Weight, bias: Tensor | None, kind: base.LinearKind) -> matmul.Linear:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        linear = matmul.Linear(self.context, self._upload(weight, kind.is_gated), bias, kind)
        self.linears.add(linear)
        return linear

    def experts(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        routing: base.Routing,
        activation: base.LinearKind,
    ) -> base.Experts:
        pairs = ((self._upload(gate_up, True), self._upload(down)) for gate_up, down in weights)
        gate_up, down = DeviceWeight.stacks(pairs, count)
        mixture = experts.Experts(self.context, count, gate_up, down, routing, activation)
        self.mixtures.add(mixture)
        return mixture

    def embedding(self, weight: Weight) -> base.Embedding:
        embedding = self.linear(weight, None, base.LinearKind.PLAIN)
        self.embeddings.add(embedding)
        return embedding

    def _upload(self, weight: Weight, is_gated: bool = False) -> DeviceWeight:
        return DeviceWeight.upload(weight, is_gated, self.device, self.dtype)

    def allocate_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def norm(self, weight: Tensor, eps: float) -> base.Norm:
        norm = rowwise.RmsNorm(self.context, weight.to(self.device, torch.float32), eps, self.dtype)
        self.norms.add(norm)
        return norm

    def build_attn_metadata(
        self, pool: base.KVPool, spans: base.AttentionSpans, rows: int, is_decode: bool
    ) -> NDArray[np.int32]:
        return metadata.build(pool, spans, rows, self.context, self.dtype, is_decode)

    def attention(
        self, pool: base.KVPool, attn_metadata: Tensor, is_decode: bool
    ) -> base.Attention:
        return partial(attention.attend, self.context, pool, attn_metadata, is_decode)

    def copy_kv(self, pool: base.KVPool, copies: Tensor, layers: int) -> None:
        kv_write.copy_kv(pool, copies, layers)

    def communicate(self, collective: Callable[..., None], *tensors: Tensor) -> None:
        collective(*tensors)

    def capture(self, loop: base.Loop) -> base.Loop:
        return loop  # `CudaGraphStream` captures whole programs

    def sample(
        self, logits: Tensor, params: base.SamplingMetadata, tables: base.SamplingTables
    ) -> tuple[Tensor, Tensor]:
        return sampling.sample(self.context, logits, params, tables)
