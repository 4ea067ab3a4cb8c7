"""The GPU path: Triton kernels, and the libraries that torch brings. No call waits for the device.

Each operation has several candidates. `trials` says how they are checked and timed.
"""

from collections.abc import Callable, Iterable, Sequence
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stage.kernels import base
from stage.kernels.gpu import attention, rowwise, sampling
from stage.kernels.gpu.attention import kv_write, metadata, tiles
from stage.kernels.gpu.experts import Experts
from stage.kernels.gpu.jit import LaunchContext
from stage.kernels.gpu.linear import Linear
from stage.kernels.gpu.linear.weights import DeviceWeight
from stage.kernels.quantization import Weight, widened


class TritonKernels:
    def __init__(self, dtype: torch.dtype, context: LaunchContext) -> None:
        self.dtype, self.device, self.context = dtype, context.device, context
        # The layers that are in use, whose shapes are the ones to tune.
        self.linears: WeakSet[Linear] = WeakSet()
        self.embeddings: WeakSet[Linear] = WeakSet()
        self.mixtures: WeakSet[Experts] = WeakSet()
        self.norms: WeakSet[rowwise.Norm] = WeakSet()

    def linear(self, weight: Weight, bias: Tensor | None, kind: base.LinearKind) -> Linear:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        linear = Linear(self.context, self.dtype, self._upload(weight), bias, kind)
        self.linears.add(linear)
        return linear

    def float32_linear(self, weight: Weight) -> base.Linear:
        wide = widened(weight).to(self.device, torch.float32)
        return lambda x: functional.linear(x.float(), wide)

    def experts(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        routing: base.Routing,
        activation: base.LinearKind,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> base.Experts:
        pairs = ((self._upload(gate_up), self._upload(down)) for gate_up, down in weights)
        gate_up, down = DeviceWeight.stacks(pairs, count)
        if biases:
            first, second = (each.to(self.device, self.dtype).contiguous() for each in biases)
            biases = first, second
        mixture = Experts(self.context, count, gate_up, down, routing, activation, biases)
        self.mixtures.add(mixture)
        return mixture

    def head_linear(self, weights: Sequence[Weight]) -> base.Linear:
        """Low bits are widened once, for cuBLAS. These are a small part of a layer's weights."""
        stack = torch.stack([widened(each).to(self.device, self.dtype) for each in weights]).mT
        return lambda x: torch.bmm(x.transpose(0, 1), stack).transpose(0, 1)

    def embedding(self, weight: Weight) -> base.Embedding:
        embedding = self.linear(weight, None, base.LinearKind.PLAIN)
        self.embeddings.add(embedding)
        return embedding

    def _upload(self, weight: Weight) -> DeviceWeight:
        return DeviceWeight.upload(weight, self.device, self.dtype)

    def allocate_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def norm(self, weight: Tensor, eps: float, bias: Tensor | None = None) -> base.Norm:
        bias = None if bias is None else bias.to(self.device, torch.float32)
        norm = rowwise.Norm(
            self.context, weight.to(self.device, torch.float32), bias, eps, self.dtype
        )
        self.norms.add(norm)
        return norm

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return rowwise.sigmoid_gate(x, logits)

    def build_attn_metadata(
        self, pool: base.KVPool, spans: base.AttentionSpans, rows: int, is_decode: bool
    ) -> NDArray[np.int32]:
        if pool.is_latent:
            return metadata.describe_rows(pool, spans, rows).ravel()
        plan = tiles.plan(pool, self.context, self.dtype, rows, is_decode)
        return metadata.build(pool, spans, rows, plan)

    def attention(
        self,
        pool: base.KVPool,
        attn_metadata: Tensor,
        is_decode: bool,
        state_rows: Tensor | None = None,
    ) -> base.Attention:
        return attention.Attention(self.context, pool, attn_metadata, is_decode, state_rows)

    def copy_kv(self, pool: base.KVPool, copies: Tensor, layers: int) -> None:
        kv_write.copy_kv(pool, copies, layers)

    def communicate(self, collective: Callable[..., None], *tensors: Tensor) -> None:
        collective(*tensors)

    def capture(self, loop: base.Loop) -> base.Loop:
        return loop  # `CudaGraphStream` captures whole programs

    def sample(
        self,
        logits: Tensor,
        metadata: base.SamplingMetadata,
        tables: base.SamplingTables,
        kept: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return sampling.sample(self.context, logits, metadata, tables, kept)
