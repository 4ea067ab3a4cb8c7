"""The trials of attention and of the KV copy. A check's inputs are made on the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stage.kernels.base import (
    Attention,
    AttentionSpans,
    AttentionSpec,
    Kernels,
    KVPool,
    ModelShape,
    QKNorm,
)
from stage.kernels.gpu import TritonKernels
from stage.kernels.gpu.attention import tiles
from stage.kernels.gpu.trials.base import EPS, HOST, LAUNCHES, Check, Random, Trial, Work, Workload
from stage.kernels.gpu.trials.pools import copy_pool, random_pool
from stage.kernels.quantization import quantize_rows

# Spans as (start, stop), by whether the pass decodes. The longest checked ones are split.
_CHECKED_SPANS = {
    True: [(0, 1), (16, 17), (1499, 1500)],
    False: [(0, 70), (5, 6), (1400, 1403), (1460, 1500)],
}
_TIMED_SPANS = {True: [(1023, 1024)] * 16, False: [(3072, 4096)]}


@dataclass(frozen=True)
class RandomPass:
    """The inputs of one pass over a pool of two layers, which have the model's two windows."""

    pool: KVPool
    spans: AttentionSpans
    is_decode: bool
    qkv: Tensor
    specs: list[AttentionSpec]

    @classmethod
    def draw(cls, random: Random, shape: ModelShape, ranges: list[tuple[int, int]]) -> "RandomPass":
        pool = random_pool(random, shape, len(ranges), max(stop for _, stop in ranges))
        spans = np.array([(*each, 0, slot) for slot, each in enumerate(ranges)], np.int32)
        if shape.has_reach:  # every second span sees all of itself
            spans = np.column_stack([spans, spans[:, 1] * (1 - spans[:, 3] % 2)])
        rows = sum(stop - start for start, stop in ranges)
        qkv = random(rows, shape.heads + 2 * shape.kv_heads, shape.head_dim)
        qk_norm = QKNorm(random(2, shape.head_dim, dtype=torch.float32), EPS)
        if shape.kv_dtype:
            # A key near the middle of two 8-bit steps could rightly go to either, and a step is
            # more than the check allows. So all lie on a step, and the norm scales a head evenly.
            values, scales = quantize_rows(qkv, shape.kv_dtype)
            qkv = (values.float() * scales[..., None]).to(qkv.dtype)
            qk_norm.weights.sign_()
        spec = AttentionSpec(shape.scale, qk_norm=qk_norm if shape.qk_norm else None)
        if shape.has_sinks:
            spec = spec._replace(sinks=2 + random(shape.heads, dtype=torch.float32))
        if shape.scales_queries:  # powers of two, which change no rounding
            steps = random(shape.heads * shape.head_dim, dtype=torch.float32).sign()
            spec = spec._replace(query_table=0, query_scales=2**steps / 2)
        specs = [spec._replace(window=window) for window in (shape.windows[0], shape.windows[-1])]
        return cls(pool, spans, rows == len(ranges), qkv.flatten(1), specs)

    def copy_to(self, device: torch.device) -> "RandomPass":
        specs = [_spec_on(device, spec) for spec in self.specs]
        return replace(
            self, pool=copy_pool(device, self.pool), qkv=self.qkv.to(device), specs=specs
        )

    def bind(self, kernels: Kernels) -> Callable[[], Attention]:
        """Send the metadata to the device. The result begins the pass, as a program would."""
        built = kernels.build_attn_metadata(self.pool, self.spans, len(self.qkv), self.is_decode)
        attn_metadata = torch.from_numpy(built).to(kernels.device)
        return partial(kernels.attention, self.pool, attn_metadata, self.is_decode)

    def attend(self, attention: Attention, layers: int) -> list[Tensor]:
        """Run the pool's two layers in turn, this many in all."""
        return [attention(self.qkv, n % 2, self.specs[n % 2]) for n in range(layers)]


def attention_trial(kernels: TritonKernels, shape: ModelShape, is_decode: bool) -> Trial:
    def make_check() -> Check:
        drawn = RandomPass.draw(Random(HOST, kernels.dtype), shape, _CHECKED_SPANS[is_decode])

        def check(each: Kernels) -> Work:
            own = drawn.copy_to(each.device)
            begin = own.bind(each)
            return lambda: [*own.attend(begin(), layers=2), _stored_vectors(own.pool)]

        return check

    def make_workload() -> Workload:
        own = RandomPass.draw(Random(kernels.device, kernels.dtype), shape, _TIMED_SPANS[is_decode])
        begin = own.bind(kernels)
        return lambda: own.attend(begin(), LAUNCHES)

    return Trial(
        operation=tiles.operation(shape, is_decode),
        candidates=tiles.candidates(shape, kernels.context, kernels.dtype, is_decode),
        make_check=make_check,
        make_workload=make_workload,
        variant=" with q and k norms" * shape.qk_norm
        + " with scaled queries" * shape.scales_queries
        + " with angles by row" * shape.rotates_by_row
        + _shards(shape),
    )


def copy_trial(kernels: TritonKernels, shape: ModelShape) -> Trial:
    def make_check() -> Check:
        drawn = random_pool(Random(HOST, kernels.dtype), shape, sequences=2, tokens=1)

        def check(each: Kernels) -> Work:
            pool = copy_pool(each.device, drawn)
            copies = torch.tensor([[1, 5, 0, 1], [0, 0, 0, 0]], dtype=torch.int32).to(each.device)

            def work() -> list[Tensor]:
                each.copy_kv(pool, copies, layers=1)
                return [_stored_vectors(pool)]

            return work

        return check

    name = f"KV copy of {tiles.kv_heads_description(shape)}"
    return Trial(name, ["Triton"], make_check, variant=_shards(shape))


def _spec_on(device: torch.device, spec: AttentionSpec) -> AttentionSpec:
    scales, sinks = (x if x is None else x.to(device) for x in (spec.query_scales, spec.sinks))
    norm = spec.qk_norm and spec.qk_norm._replace(weights=spec.qk_norm.weights.to(device))
    return spec._replace(qk_norm=norm, query_scales=scales, sinks=sinks)


def _shards(shape: ModelShape) -> str:
    return f", in {shape.page_shards} shards" * (shape.page_shards > 1)


def _stored_vectors(pool: KVPool) -> Tensor:
    if pool.is_quantized:
        return (pool.elements.float() * pool.scales[..., None]).flatten(0, -2)
    return pool.pages.flatten(0, -2).clone()
