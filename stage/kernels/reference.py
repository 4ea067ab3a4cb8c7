"""Each operation in plain torch: slow, obvious, and the standard that the others are held to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stage.api import PAGE_TOKENS
from stage.kernels import base, noise, reference_recurrent
from stage.kernels.adapters import AdapterTables, AddDeltas, PairDeltas, add_deltas
from stage.kernels.quantization import LazyWeight, Weight, quantize_rows, rounded_to_fp8, widened
from stage.kernels.states import RecurrentSpec
from stage.kernels.weight_memory import WeightMemory

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ReferenceKernels:
    dtype: torch.dtype
    device: torch.device = _CPU
    has_fp8_inputs: bool = False  # a linear layer with low-bit weights rounds its inputs to FP8
    memory: WeightMemory = field(default_factory=lambda: WeightMemory(_CPU), compare=False)

    def linear(self, weight: Weight, bias: Tensor | None, kind: base.LinearKind) -> base.Linear:
        weight = self.memory.keep_weight(weight, self.dtype)
        bias = self.memory.keep_any(bias, self.dtype)

        def linear(x: Tensor) -> Tensor:
            if self.has_fp8_inputs and not isinstance(weight, Tensor):
                x = rounded_to_fp8(x, weight.group_size)
            wide = widened(weight).float(), None if bias is None else bias.float()
            out = functional.linear(x.float(), *wide).to(self.dtype)
            return self.activate(out, kind) if kind.has_activation else out

        return linear

    def float32_linear(self, weight: Weight) -> base.Linear:
        return replace(self, dtype=torch.float32).linear(weight, None, base.LinearKind.PLAIN)

    def experts(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        routing: base.Routing,
        activation: base.LinearKind,
        biases: tuple[Tensor, Tensor] | None = None,
        deltas: tuple[PairDeltas, PairDeltas] | None = None,
    ) -> base.Experts:
        own_biases = zip(*biases, strict=True) if biases else [(None, None)] * count
        mlps = [
            [self.linear(*each, base.LinearKind.PLAIN) for each in zip(pair, own, strict=True)]
            for pair, own in zip(weights, own_biases, strict=True)
        ]

        def experts(x: Tensor, logits: Tensor) -> Tensor:
            chosen, shares = route(logits, routing)
            out = torch.zeros_like(x, dtype=torch.float32)
            for expert, (up, down) in enumerate(mlps):
                rows, ranks = torch.where(chosen == expert)
                own = run_expert(self, (up, down), activation, deltas, x[rows], rows, expert)
                out[rows] += shares[rows, ranks, None] * own
            return out.to(self.dtype)

        return experts

    def head_linear(self, weights: Sequence[Weight]) -> base.Linear:
        heads = [self.linear(weight, None, base.LinearKind.PLAIN) for weight in weights]
        return lambda x: torch.stack([each(x[:, head]) for head, each in enumerate(heads)], dim=1)

    def embedding(self, weight: Weight | LazyWeight) -> base.Embedding:
        weight = weight[:]
        weight = weight.to(self.dtype) if isinstance(weight, Tensor) else weight
        return _Embedding(self.memory.keep(widened(weight), torch.float32), self.dtype)

    def adapters(self, tables: AdapterTables) -> AddDeltas:
        return partial(add_deltas, tables)

    def activate(self, x: Tensor, kind: base.LinearKind) -> Tensor:
        return activate(x, kind).to(x.dtype)

    def allocate_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def norm(self, weight: Tensor, eps: float, bias: Tensor | None = None) -> base.Norm:
        weight = self.memory.keep(weight, torch.float32)
        bias = self.memory.keep_any(bias, torch.float32)

        def norm(x: Tensor, add: base.Branch | None = None) -> Tensor:
            if add and add.norm and add.is_post_norm:
                x.copy_(add.norm(x + add.output))
            elif add:
                x += add.norm(add.output) if add.norm else add.output
            given = x.float(), weight.shape, weight
            if bias is None:
                return functional.rms_norm(*given, eps).to(self.dtype)
            return functional.layer_norm(*given, bias, eps).to(self.dtype)

        return norm

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return (x.float() * logits.float().sigmoid()).to(x.dtype)

    def build_attn_metadata(
        self, pool: base.KVPool, spans: base.AttentionSpans, rows: int, is_decode: bool
    ) -> NDArray[np.int32]:
        return spans

    def attention(
        self, pool: base.KVPool, spans: Tensor, is_decode: bool, state_rows: Tensor | None = None
    ) -> base.Attention:
        return _Attention(pool, spans, state_rows)

    def copy_kv(self, pool: base.KVPool, copies: Tensor, layers: int) -> None:
        for page, token, first, times in copies.tolist():
            for layer in range(first + layers, first + (times + 1) * layers):
                for each in (pool.elements, pool.scales) if pool.is_quantized else (pool.pages,):
                    each[page, :, layer, :, :, token] = each[page, :, layer - layers, :, :, token]

    def communicate(self, collective: Callable[..., None], *tensors: Tensor) -> None:
        collective(*tensors)

    def capture(self, loop: base.Loop) -> base.Loop:
        return loop

    def sample(
        self,
        logits: Tensor,
        metadata: base.SamplingMetadata,
        tables: base.SamplingTables,
        kept: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        scores = [_penalise(each, row, metadata, tables) for row, each in enumerate(logits.clone())]
        how = metadata.temperature, metadata.top_k, metadata.top_p, metadata.min_p, metadata.key
        tokens = torch.tensor(list(map(_sample_row, scores, *(each.tolist() for each in how))))
        if kept is not None:
            torch.stack(scores, out=kept)
        log_sums = logits.logsumexp(dim=-1)
        return tokens.where(log_sums.isfinite(), base.NO_TOKEN), log_sums


@dataclass(frozen=True)
class _Embedding:
    weight: Tensor
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.float(), self.weight).to(self.dtype)

    def lookup(self, tokens: Tensor) -> Tensor:
        return self.weight[tokens]


def activate(gate_up: Tensor, kind: base.LinearKind) -> Tensor:
    """Return an activation in float32."""
    if kind is base.LinearKind.SQUARED_RELU:
        return gate_up.float().relu().square()
    if kind is base.LinearKind.GELU:
        return functional.gelu(gate_up.float(), approximate="tanh")
    gate, up = gate_up.float().chunk(2, dim=-1)
    if kind is base.LinearKind.SILU_GATED:
        return functional.silu(gate) * up
    if kind is base.LinearKind.GELU_GATED:
        return functional.gelu(gate, approximate="tanh") * up
    slope, _, limit = base.GATE_CURVES[kind]
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(slope * gate) * (up.clamp(-limit, limit) + 1)


def run_expert(
    kernels: base.Kernels,
    matmuls: tuple[base.Linear, base.Linear],
    activation: base.LinearKind,
    deltas: tuple[PairDeltas, PairDeltas] | None,
    x: Tensor,
    rows: Tensor,
    expert: int,
) -> Tensor:
    """Take `x`, which has these rows of the batch, through one expert's plain matmuls."""
    for index, matmul in enumerate(matmuls):
        out = matmul(x)
        if deltas:
            deltas[index](out, x, rows, torch.full_like(rows, expert, dtype=torch.int32))
        x = out if index else kernels.activate(out, activation)
    return x


def route(logits: Tensor, routing: base.Routing) -> tuple[Tensor, Tensor]:
    """Return each row's experts and their shares."""
    logits = logits.float()
    shares = logits.sigmoid() if routing.is_sigmoid else logits.softmax(dim=1)
    scores = shares if routing.is_sigmoid else logits  # whose order no underflow has blurred
    scores = scores if routing.bias is None else shares + routing.bias
    if routing.top_groups < routing.groups:
        grouped = torch.unflatten(scores, 1, (routing.groups, -1))
        ranks = _ranked(grouped.topk(2).values.sum(dim=2)).argsort(dim=1)
        scores = grouped.where(ranks[..., None] < routing.top_groups, -torch.inf).flatten(1)
    chosen = _ranked(scores)[:, : routing.top_k]
    shares = shares.gather(1, chosen)
    if routing.is_normalised:
        shares = shares / (shares.sum(dim=1, keepdim=True) + base.LEAST_SHARE)
    return chosen, shares * routing.scale


def _ranked(scores: Tensor) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


@dataclass(frozen=True)
class _Attention:
    pool: base.KVPool
    spans: Tensor
    state_rows: Tensor | None

    def __call__(self, qkv: Tensor, layer: int, spec: base.AttentionSpec) -> Tensor:
        return self.attend(self._store(qkv, layer, spec), layer, spec).to(qkv.dtype)

    def store(self, qkv: Tensor, layer: int, spec: base.AttentionSpec) -> Tensor:
        return self._store(qkv, layer, spec).to(qkv.dtype)

    def attend(self, queries: Tensor, layer: int, spec: base.AttentionSpec) -> Tensor:
        spans = self._spans(layer, spec)
        outputs = [_attend(queries[span.rows], span, self.pool, spec) for span in spans]
        return torch.cat(outputs).to(queries.dtype)

    def _store(self, qkv: Tensor, layer: int, spec: base.AttentionSpec) -> Tensor:
        spans = self._spans(layer, spec)
        return torch.cat([_store(qkv[span.rows], span, self.pool, spec) for span in spans])

    def _spans(self, layer: int, spec: base.AttentionSpec) -> Iterator["_Span"]:
        row, tables = 0, self.pool.page_tables[spec.cache_group]
        for start, stop, plane, slot, *reach in self.spans.tolist():
            rows = torch.arange(row, row := row + stop - start)
            yield _Span(rows, torch.arange(start, stop), plane + layer, tables[slot], sum(reach))

    def attend_latent(
        self, inputs: base.SharedKey, layer: int, scale: float, chosen: Tensor | None
    ) -> Tensor:
        outputs = []
        for row, (queries, keys) in enumerate(self._stored_keys(inputs, layer, first=0)):
            seen = keys if chosen is None else keys[chosen[row, : len(keys)]]
            weights = (scale * queries @ seen.T).softmax(dim=1)
            outputs.append(weights @ seen[:, : inputs.plain.shape[2]])
        return torch.stack(outputs).to(inputs.key.dtype)

    def choose_tokens(
        self, inputs: base.SharedKey, weights: Tensor, layer: int, top_k: int
    ) -> Tensor:
        chosen = torch.arange(top_k, dtype=torch.int32).repeat(len(weights), 1)
        first = self.pool.head_dim - inputs.key.shape[1]
        for row, (queries, keys) in enumerate(self._stored_keys(inputs, layer, first)):
            best = _ranked(weights[row].float() @ (queries @ keys.T).relu())[:top_k]
            chosen[row, : len(best)] = best.sort().values
        return chosen

    def recur(self, projected: Tensor, rates: Tensor, layer: int, spec: RecurrentSpec) -> Tensor:
        assert self.pool.states and self.state_rows is not None
        inputs = self.pool.states, self.state_rows, projected, rates
        return reference_recurrent.recur(*inputs, layer, spec)

    def _stored_keys(
        self, inputs: base.SharedKey, layer: int, first: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Store each row's key from the element `first` on. Yield its queries and all its keys."""
        pool, (weight, bias, eps), dtype = self.pool, inputs.norm, inputs.key.dtype
        stored = pool.pages[:, 0, :, 0, 0, :, first : first + inputs.key.shape[1]]
        keys, dim = inputs.key.to(torch.float32, copy=True), inputs.plain.shape[2]
        normed = keys[:, : len(weight)]
        if bias is None:
            normed.copy_(functional.rms_norm(normed, weight.shape, weight, eps))
        else:
            normed.copy_(functional.layer_norm(normed, weight.shape, weight, bias, eps))
        places = [(at, *rest) for a, b, *rest in self.spans.tolist() for at in range(a, b)]
        for row, (position, plane, slot) in enumerate(places):
            cos_sin, tokens = pool.cos_sin_cache[0, position, None], torch.arange(position + 1)
            pages = pool.page_tables[0, slot, tokens // PAGE_TOKENS]
            keys[row, dim:] = _rotate(keys[None, None, row, dim:], cos_sin)[0, 0]
            stored[pages[-1], plane + layer, position % PAGE_TOKENS] = keys[row]
            rotary = _rotate(inputs.rotary[None, row].float(), cos_sin)[0].to(dtype)
            queries = torch.cat([inputs.plain[row], rotary], dim=1)
            yield queries.float(), stored[pages, plane + layer, tokens % PAGE_TOKENS].float()


class _Span(NamedTuple):
    rows: Tensor
    positions: Tensor
    layer: int
    table: Tensor
    reach: int

    def cells(self, positions: Tensor) -> tuple[Tensor | slice | int, ...]:
        """Index all heads' keys and values of these tokens."""
        pages, offsets = self.table[positions // PAGE_TOKENS], positions % PAGE_TOKENS
        return pages, slice(None), self.layer, slice(None), slice(None), offsets


def _store(qkv: Tensor, span: _Span, pool: base.KVPool, spec: base.AttentionSpec) -> Tensor:
    """Write a span's keys and values, and return its queries in float32."""
    heads = [pool.heads, pool.kv_heads, pool.kv_heads]
    q, k, v = qkv.float().unflatten(1, (-1, pool.head_dim)).split(heads, dim=1)
    if qk_norm := spec.qk_norm:
        q, k = (
            functional.rms_norm(x, weight.shape, weight, qk_norm.eps).to(qkv.dtype).float()
            for x, weight in zip((q, k), qk_norm.weights, strict=True)
        )
    rotations = pool.cos_sin_cache[:, span.rows if pool.rotates_by_row else span.positions]
    kv = torch.stack([_rotate(k, rotations[spec.rope_table]), v], dim=2).to(qkv.dtype)
    kv, written = kv.unflatten(1, (pool.shards, -1)), span.cells(span.positions)
    if pool.is_quantized:
        kv, pool.scales[written] = quantize_rows(kv, pool.pages.dtype)
    pool.elements[*written, :] = kv
    q = _rotate(q, rotations[spec.rope_tables[0]]).flatten(1)
    return q if spec.query_scales is None else q * spec.query_scales


def _attend(queries: Tensor, span: _Span, pool: base.KVPool, spec: base.AttentionSpec) -> Tensor:
    q, new = queries.float().view(len(queries), pool.heads, -1), span.positions[:, None]
    positions = torch.arange(max(int(new[-1]) + 1, span.reach))
    kv = pool.elements[*(read := span.cells(positions)), :].float()
    kv = kv * pool.scales[read][..., None] if pool.is_quantized else kv
    keys, values = kv.flatten(1, 2).unbind(dim=2)
    is_seen = ((positions <= new) | (positions < span.reach)) & (positions > new - spec.window)
    mask = torch.where(is_seen, 0.0, -torch.inf)
    if spec.sinks is not None:  # a sink is one more token, whose key and value are 0
        keys, values = (functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in (keys, values))
        sinks = spec.sinks[:, None, None].expand(-1, len(new), 1)
        mask = torch.cat([mask.expand(pool.heads, -1, -1), sinks], dim=2)
    out = functional.scaled_dot_product_attention(
        q.transpose(0, 1),
        keys.transpose(0, 1),
        values.transpose(0, 1),
        attn_mask=mask,
        scale=spec.scale,
        enable_gqa=True,
    )
    return out.transpose(0, 1).flatten(1)


def _rotate(x: Tensor, cos_sin_cache: Tensor) -> Tensor:
    cos, sin = cos_sin_cache[:, None].unbind(dim=2)
    u, v = x.chunk(2, dim=-1)
    return torch.cat([u * cos - v * sin, v * cos + u * sin], dim=-1)


def _penalise(
    scores: Tensor, row: int, metadata: base.SamplingMetadata, tables: base.SamplingTables
) -> Tensor:
    if (slot := metadata.penalty_slot[row]) != base.NO_SLOT:
        drafts = metadata.input_token[row + 1 - metadata.num_drafts[row] : row + 1]
        counts = tables.counts[slot] + base.OUTPUT_COUNT * drafts.bincount(minlength=len(scores))
        outputs, repetition = counts // base.OUTPUT_COUNT, metadata.repetition_penalty[row]
        scores = scores + tables.biases[slot]
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(counts > 0, repeated, scores)
        scores -= metadata.presence_penalty[row] * (outputs > 0)
        scores -= metadata.frequency_penalty[row] * outputs
    if (slot := metadata.mask_slot[row]) != base.NO_SLOT:
        tokens = torch.arange(len(scores))
        bits = tables.masks[slot, tokens // base.MASK_BITS] >> (tokens % base.MASK_BITS)
        scores = scores.where(bits & 1 == 1, -torch.inf)
    return scores


def _sample_row(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, key: int
) -> int:
    """Return the token, and set the logits of those that are cut to minus infinity."""
    if not logits.logsumexp(dim=0).isfinite():
        return base.NO_TOKEN
    if temperature == 0:
        return int(logits.argmax())
    scores = (logits.double() - logits.max()) / temperature
    scores[scores.exp() < min_p] = -torch.inf
    if 0 < top_k < len(scores):
        scores[scores < scores.topk(top_k).values[-1]] = -torch.inf
    if top_p < 1:
        ranked = scores.sort(descending=True).values
        last = (ranked.softmax(dim=0).cumsum(dim=0) < top_p).sum()
        scores[scores < ranked[last]] = -torch.inf
    logits[scores == -torch.inf] = -torch.inf
    uniform = noise.uniform(noise.scramble(key, torch.arange(len(scores)))).double()
    return int((scores - (-uniform.log()).log()).argmax())
