"""How each operation of a model is tried on a card: on what it is checked, and on what timed.

A check is one function of a set of kernels, so that it runs alike on a candidate and on the
reference. Its inputs are random and seeded, so that no checkpoint can pass or fail it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, product

import numpy as np
import torch
from torch import Tensor

from stage.cache.layout import PageLayout, pages_for
from stage.kernels import base
from stage.kernels.base import (
    NO_SLOT,
    Branch,
    Kernels,
    KVPool,
    ModelShape,
    SamplingMetadata,
)
from stage.kernels.gpu import TritonKernels, experts, matmul, metadata, rowwise, sampling
from stage.kernels.gpu.weights import DeviceWeight
from stage.kernels.quantization import FP8, QuantizedWeight, Weight, quantize_rows

Workload = Callable[[], object]

_MIN_LAUNCHES = 16  # in a timed graph, so that launching the graph counts for little
_EPS = 1e-5
_REFERENCE_OUTPUTS = 8192  # at a time, since the reference widens its weights to float32
# Spans as (start, stop), by whether the pass decodes. The longest checked ones are split.
_CHECKED_SPANS = {
    True: [(0, 1), (16, 17), (1499, 1500)],
    False: [(0, 70), (5, 6), (1400, 1403), (1460, 1500)],
}
_TIMED_SPANS = {True: [(1023, 1024)] * 16, False: [(1024, 2048)]}
# Each is (temperature, top-k, top-p, min-p, and the repetition, presence and frequency penalties).
_SAMPLING_WAYS = [
    (0.0, 0, 1.0, 0.0, 1.0, 0.0, 0.0),
    (0.0, 0, 1.0, 0.0, 1.5, 0.5, 0.5),
    (1.0, 0, 1.0, 0.01, 1.0, 0.0, 0.0),
    (0.7, 20, 0.8, 0.0, 1.1, 0.0, 0.0),
    (1.0, 0, 0.5, 0.0, 1.0, 1.0, 0.0),
]


@dataclass(frozen=True)
class Trial:
    operation: str
    candidates: Sequence[object]
    check: Callable[[Kernels], list[Tensor]]  # gives rows of results, which must be the reference's
    prepare: Callable[[], Workload] | None = None  # gives what to time, if there is a choice
    variant: str = ""  # what else about the model changes the kernel that is checked


def for_model(kernels: TritonKernels, shape: ModelShape) -> Iterator[Trial]:
    """Yield a trial of every operation, first those on which a decode step spends the most."""
    yield _attention_trial(kernels, shape, is_decode=True)
    for rows in (*matmul.ROW_TILES, 2 * matmul.MANY_ROWS):
        alike = defaultdict(list)
        for linear in kernels.linears:
            alike[linear.operation(rows)].append(linear)
        for name, linears in sorted(alike.items()):
            check = partial(_check_linear, linears[0], rows - 3)
            prepare = partial(_time_linears, linears, rows, kernels.dtype)
            yield Trial(name, linears[0].candidates(rows), check, prepare)
    mixtures = list(kernels.mixtures)  # a model's are all alike
    for rows in mixtures[0].row_classes if mixtures else ():
        check, prepare = (
            partial(_check_experts, mixtures[0], rows),
            partial(_time_experts, mixtures, rows, kernels.dtype),
        )
        variant = ", normalised" * mixtures[0].routing.is_normalised
        yield Trial(mixtures[0].operation(rows), experts.TILES, check, prepare, variant)
    for name, norm in sorted({norm.operation: norm for norm in kernels.norms}.items()):
        yield Trial(
            name, rowwise.WARPS, partial(_check_norm, len(norm.weight)), partial(_time_norm, norm)
        )
    yield _attention_trial(kernels, shape, is_decode=False)
    yield Trial(
        sampling.operation(shape.vocab),
        sampling.TILES,
        lambda each: [result[:, None] for result in _sampler(each, shape.vocab)()],
        partial(_sampler, kernels, shape.vocab),
    )
    name = f"KV copy of {metadata.kv_heads_description(shape)}"
    yield Trial(name, ["Triton"], partial(_check_copy_kv, shape), variant=_shards(shape))
    for table in (each.weight for each in kernels.embeddings if each.weight.format):
        yield Trial(f"lookup in {table.description}", ["Triton"], partial(_check_lookup, table))


class _Random:
    """Makes the same normal values each time. Large ones are best drawn on their own device."""

    def __init__(self, device: torch.device, dtype: torch.dtype, on_host: bool = True) -> None:
        self._device, self._dtype = device, dtype
        self._source = torch.device("cpu") if on_host else device
        torch.manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self._dtype, device=self._source).to(self._device)

    def weight(self, like: DeviceWeight, max_outputs: int | None = None) -> Weight:
        """Return a weight of the same shape and format, which keeps the size of its inputs."""
        (outputs, inputs), form = like.shape, like.format
        outputs = min(outputs, max_outputs or outputs)
        if form is None:
            return self(outputs, inputs).mul_(inputs**-0.5)
        group_size = form.group_size or inputs
        groups = outputs, -(-inputs // group_size)
        values = self._bytes(256, outputs, inputs * form.bits // 8)
        if form.is_fp8:
            values = values.masked_fill_(values & 127 == 127, 0).view(FP8)  # which were NaN
        scales = (1 + self(*groups, dtype=torch.float32).abs()) * inputs**-0.5 / 2**form.bits
        zeros = self._bytes(2**form.bits, *groups) if form.has_zeros else None
        order = self(inputs, dtype=torch.float32).argsort().int() if form.is_reordered else None
        scales = scales.to(form.scale_dtype)
        return QuantizedWeight(values, scales, group_size, form.bits, zeros, order)

    def _bytes(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, dtype=torch.uint8, device=self._source).to(self._device)


def _check_linear(like: matmul.Linear, rows: int, kernels: Kernels) -> list[Tensor]:
    """The reference runs on the card too, since a CPU would take long over an LM head."""
    random = _Random(like.context.device, kernels.dtype, on_host=False)
    outputs, inputs = like.weight.shape
    weight, x = random.weight(like.weight), random(rows, inputs)
    bias = None if like.bias is None else random(outputs)
    if isinstance(kernels, TritonKernels) or bias is not None or like.kind.is_gated:
        out = kernels.linear(weight, bias, like.kind)(x)
        return [out.sum(dim=0) if out.dim() == 3 else out]
    slices = (weight[at : at + _REFERENCE_OUTPUTS] for at in range(0, outputs, _REFERENCE_OUTPUTS))
    return [torch.cat([kernels.linear(each, None, like.kind)(x) for each in slices], dim=1)]


def _check_lookup(like: DeviceWeight, kernels: Kernels) -> list[Tensor]:
    device = like.tensors.elements.device
    table = _Random(device, kernels.dtype, on_host=False).weight(like, _REFERENCE_OUTPUTS)
    return [kernels.embedding(table).lookup(torch.tensor([len(table) - 1, 0, 0]).to(device))]


def _time_linears(linears: list[matmul.Linear], rows: int, dtype: torch.dtype) -> Workload:
    """Take the model's layers in turn, so that weights come from memory and not from the cache."""
    x = torch.zeros(rows, linears[0].weight.shape[1], dtype=dtype, device=linears[0].context.device)
    turns = list(islice(cycle(linears), max(len(linears), _MIN_LAUNCHES)))
    return lambda: [linear(x) for linear in turns]


def _check_experts(like: experts.Experts, rows: int, kernels: Kernels) -> list[Tensor]:
    random = _Random(like.context.device, kernels.dtype, on_host=False)
    x, logits = random(rows, like.down.shape[0]), random(rows, like.count)
    weights = ((random.weight(like.gate_up), random.weight(like.down)) for _ in range(like.count))
    return [kernels.experts(weights, like.count, like.routing, like.activation)(x, logits)]


def _time_experts(mixtures: list[experts.Experts], rows: int, dtype: torch.dtype) -> Workload:
    first = mixtures[0]
    logits = _Random(first.context.device, dtype, on_host=False)(rows, first.count)
    x = logits.new_zeros(rows, first.down.shape[0])
    turns = list(islice(cycle(mixtures), _MIN_LAUNCHES))
    return lambda: [mixture(x, logits) for mixture in turns]


def _check_norm(width: int, kernels: Kernels) -> list[Tensor]:
    random = _Random(kernels.device, kernels.dtype)
    norm, second = (kernels.norm(random(width), _EPS) for _ in range(2))
    results = [norm(random(3, width, dtype=torch.float32))]
    for in_parts, form in product((False, True), [(None, False), (second, False), (second, True)]):
        x = random(3, width, dtype=torch.float32)
        output = random(3, 3, width, dtype=torch.float32) if in_parts else random(3, width)
        if in_parts and not isinstance(kernels, TritonKernels):
            output = output.sum(dim=0)
        results += norm(x, Branch(output, *form)), x
    return results


def _time_norm(norm: rowwise.RmsNorm) -> Workload:
    x, output = norm.weight.new_zeros(2, 1, len(norm.weight))
    return lambda: [norm(x, Branch(output)) for _ in range(_MIN_LAUNCHES)]


def _pool(random: _Random, shape: ModelShape, sequences: int, tokens: int) -> KVPool:
    """Return a pool of two layers in which every sequence's pages are full and scattered."""
    count, layout = (
        pages_for(tokens),
        PageLayout(2, shape.kv_heads, shape.head_dim, 0, shape.page_shards),
    )
    pages = random(sequences * count + 1, *layout.shape)
    order = [*np.random.default_rng(0).permutation(sequences * count), *[sequences * count] * count]
    tables = torch.tensor(order, dtype=torch.int32).view(-1, count).to(pages.device)
    angles = random(tokens, shape.head_dim // 2, dtype=torch.float32)
    rope = torch.stack([angles.cos(), angles.sin()], 1)[None]
    pool = KVPool(pages, tables, rope, shape.heads, shape.windows)
    return in_eight_bits(pool, shape.kv_dtype) if shape.kv_dtype else pool


def in_eight_bits(pool: KVPool, dtype: torch.dtype) -> KVPool:
    """Round a pool's KV. Its RoPE makes only quarter turns, which keep keys on their steps."""
    layout = PageLayout(pool.layers, pool.kv_heads, pool.head_dim, dtype.itemsize, pool.shards)
    pages = pool.pages.new_empty(len(pool.pages), *layout.shape, dtype=dtype)
    cos, sin = pool.cos_sin_cache.unbind(dim=2)
    turns = torch.stack([cos.abs() >= sin.abs(), cos.abs() < sin.abs()], dim=2)
    rounded = replace(pool, pages=pages, cos_sin_cache=pool.cos_sin_cache.sign() * turns)
    for layer, vectors in enumerate(pool.pages.unbind(dim=2)):  # which bounds the float32 copies
        rounded.elements[:, :, layer], rounded.scales[:, :, layer] = quantize_rows(vectors, dtype)
    return rounded


def _stored_vectors(pool: KVPool) -> Tensor:
    vectors = pool.elements.float() * pool.scales[..., None] if pool.is_quantized else pool.pages
    return vectors.flatten(0, -2)


def _attention_trial(kernels: TritonKernels, shape: ModelShape, is_decode: bool) -> Trial:
    def check(each: Kernels) -> list[Tensor]:
        random = _Random(each.device, each.dtype)
        pool, attend = _attender(each, random, shape, is_decode, _CHECKED_SPANS[is_decode])
        return [attend(0), attend(1), _stored_vectors(pool)]

    def prepare() -> Workload:
        random = _Random(kernels.device, kernels.dtype, on_host=False)
        _, attend = _attender(kernels, random, shape, is_decode, _TIMED_SPANS[is_decode])
        return lambda: [attend(launch % 2) for launch in range(_MIN_LAUNCHES)]

    name, variant = metadata.operation(shape, is_decode), " with q and k norms" * shape.qk_norm
    return Trial(name, metadata.candidates(is_decode), check, prepare, variant + _shards(shape))


def _shards(shape: ModelShape) -> str:
    return f", in {shape.page_shards} shards" * (shape.page_shards > 1)


def _attender(
    kernels: Kernels,
    random: _Random,
    shape: ModelShape,
    is_decode: bool,
    ranges: list[tuple[int, int]],
) -> tuple[KVPool, Callable[[int], Tensor]]:
    pool = _pool(random, shape, len(ranges), max(stop for _, stop in ranges))
    spans = np.array([(*each, 0, slot) for slot, each in enumerate(ranges)], np.int32)
    rows = sum(stop - start for start, stop in ranges)
    built = torch.from_numpy(kernels.build_attn_metadata(pool, spans, rows, is_decode))
    attention = kernels.attention(pool, built.to(kernels.device), is_decode)
    qkv = random(rows, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    qk_norm = base.QKNorm(random(2, shape.head_dim, dtype=torch.float32), _EPS)
    if shape.kv_dtype:
        # A key near the middle of two 8-bit steps could rightly go to either, and a step is more
        # than the check allows. So all lie on a step, and the norm scales a head evenly.
        values, scales = quantize_rows(qkv.view(rows, -1, shape.head_dim), shape.kv_dtype)
        qkv = (values.float() * scales[..., None]).flatten(1).to(qkv.dtype)
        qk_norm.weights.sign_()
    spec = base.AttentionSpec(shape.scale, qk_norm=qk_norm if shape.qk_norm else None)
    specs = [spec._replace(window=window) for window in (shape.windows[0], shape.windows[-1])]
    return pool, lambda layer: attention(qkv, layer, specs[layer])


def _check_copy_kv(shape: ModelShape, kernels: Kernels) -> list[Tensor]:
    pool = _pool(_Random(kernels.device, kernels.dtype), shape, sequences=2, tokens=1)
    copies = torch.tensor([[1, 5, 0, 1], [0, 0, 0, 0]], dtype=torch.int32)
    kernels.copy_kv(pool, copies.to(kernels.device), layers=1)
    return [_stored_vectors(pool)]


def _sampler(kernels: Kernels, vocab: int) -> Callable[[], tuple[Tensor, Tensor]]:
    """Sample a row in each way. The second slot's tables serve every row that has penalties."""
    random, rows = _Random(kernels.device, kernels.dtype), range(len(_SAMPLING_WAYS))
    logits = 3 * random(len(rows), vocab)
    counts = (2 * random(2, vocab)).abs().int()
    masks = (2**20 * random(2, -(-vocab // base.MASK_BITS), dtype=torch.float32)).int()
    tables = base.SamplingTables(counts, random(2, vocab, dtype=torch.float32), masks)
    slots = [NO_SLOT if way[-3:] == (1, 0, 0) else 1 for way in _SAMPLING_WAYS]
    columns = *zip(*_SAMPLING_WAYS, strict=True), slots, slots, rows, rows, rows
    given = SamplingMetadata(*(torch.tensor(column).to(kernels.device) for column in columns))
    return partial(kernels.sample, logits, given, tables)
