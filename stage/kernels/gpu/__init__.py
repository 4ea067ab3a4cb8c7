"""The GPU path: Triton kernels, and the libraries that torch brings. No call waits for the device.

Each operation has several candidates. `trials` says how they are checked and timed.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stage.kernels import base
from stage.kernels.adapters import AdapterTables, AddDeltas, PairDeltas
from stage.kernels.gpu import adapters, attention, rowwise, sampling
from stage.kernels.gpu.attention import kv_write, metadata, tiles
from stage.kernels.gpu.experts import Experts
from stage.kernels.gpu.jit import LaunchContext
from stage.kernels.gpu.linear import Linear
from stage.kernels.gpu.linear.weights import DeviceWeight
from stage.kernels.quantization import LazyWeight, Weight, widened
from stage.kernels.weight_memory import WeightMemory


class TritonKernels:
    def __init__(self, dtype: torch.dtype, context: LaunchContext) -> None:
        self.dtype, self.device, self.context = dtype, context.device, context
        self.memory = WeightMemory(self.device)
        # The layers that are in use, whose shapes are the ones to tune.
        self.linears: WeakSet[Linear] = WeakSet()
        self.embeddings: WeakSet[Linear] = WeakSet()
        self.mixtures: WeakSet[Experts] = WeakSet()
        self.norms: WeakSet[rowwise.Norm] = WeakSet()

    def linear(self, weight: Weight, bias: Tensor | None, kind: base.LinearKind) -> Linear:
        uploaded = DeviceWeight.upload(weight, self.memory, self.dtype)
        bias = self.memory.keep_any(bias, self.dtype)
        linear = Linear(self.context, self.dtype, uploaded, bias, kind)
        self.linears.add(linear)
        return linear

    def float32_linear(self, weight: Weight) -> base.Linear:
        wide = self.memory.keep(widened(weight), torch.float32)
        return lambda x: functional.linear(x.float(), wide)

    def experts(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        routing: base.Routing,
        activation: base.LinearKind,
        biases: tuple[Tensor, Tensor] | None = None,
        deltas: tuple[PairDeltas, PairDeltas] | None = None,
    ) -> base.Experts:
        upload = partial(DeviceWeight.upload, memory=WeightMemory(self.device), dtype=self.dtype)
        pairs = ((upload(gate_up), upload(down)) for gate_up, down in weights)
        gate_up, down = DeviceWeight.stacks(pairs, count, self.memory)
        if biases:
            first, second = (self.memory.keep(each, self.dtype) for each in biases)
            biases = first, second
        mixture = Experts(self.context, count, gate_up, down, routing, activation, biases, deltas)
        self.mixtures.add(mixture)
        return mixture

    def head_linear(self, weights: Sequence[Weight]) -> base.Linear:
        """Low bits are widened once, for cuBLAS. These are a small part of a layer's weights."""
        stack = self.memory.keep(torch.stack(list(map(widened, weights))), self.dtype).mT
        return lambda x: torch.bmm(x.transpose(0, 1), stack).transpose(0, 1)

    def embedding(self, weight: Weight | LazyWeight) -> base.Embedding:
        embedding = self.linear(weight[:], None, base.LinearKind.PLAIN)
        self.embeddings.add(embedding)
        return embedding

    def adapters(self, tables: AdapterTables) -> AddDeltas:
        return partial(adapters.add_deltas, tables)

    def activate(self, x: Tensor, kind: base.LinearKind) -> Tensor:
        return rowwise.activate(x, kind)

    def allocate_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def norm(self, weight: Tensor, eps: float, bias: Tensor | None = None) -> base.Norm:
        weight = self.memory.keep(weight, torch.float32)
        bias = self.memory.keep_any(bias, torch.float32)
        norm = rowwise.Norm(self.context, weight, bias, eps, self.dtype)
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
