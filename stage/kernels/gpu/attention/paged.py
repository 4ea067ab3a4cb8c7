"""The Triton kernels of attention.

A task is one split (see `metadata`) for one KV head. The queries that share that head are stacked,
so every load serves them all, and the softmax is computed online over blocks of tokens.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc

from stage.kernels.base import AttentionSpec, KVPool
from stage.kernels.gpu.attention import kv_write, metadata, tiles
from stage.kernels.gpu.attention.kv_write import (
    HEADER_FIELDS,
    ROW_FIELDS,
    keys_offset,
    load_rotated,
    scale_pointer,
    store_kv,
)
from stage.kernels.gpu.conversions import to_type, widen_kv
from stage.kernels.gpu.jit import INFINITY, PAGE, LaunchContext, helper, kernel

SPLIT_FIELDS = tl.constexpr(metadata.SPLIT_FIELDS)
MERGE_FIELDS = tl.constexpr(metadata.MERGE_FIELDS)
MAX_PARTS = tl.constexpr(metadata.MAX_PARTS)
# This is below every score yet finite, since a block may be fully masked and inf - inf is NaN.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


def attend(
    out: Tensor,
    source: Tensor,
    pool: KVPool,
    attn_metadata: Tensor,
    layer: int,
    spec: AttentionSpec,
    context: LaunchContext,
    plan: tiles.Plan,
) -> None:
    """Fill the rows that have tasks. `source` holds q, k and v when decoding, or else rotated q."""
    header = metadata.header(pool, spec.window)
    capacity = sum(tiling.max_parts for tiling in plan.tilings) * pool.heads
    parts = out.new_empty(capacity, pool.head_dim, dtype=torch.float32)
    lse = out.new_empty(capacity, dtype=torch.float32)
    for section, tiling in enumerate(plan.tilings):
        splits = min(tiling.target_splits, len(out) * metadata.MAX_PARTS)
        _attend[(splits * pool.kv_heads,)](
            out=out,
            parts=parts,
            lse=lse,
            counters=context.counters,
            source=source,
            rotation=kv_write.Rotation.of(pool, spec) if plan.is_decode else None,
            sinks=spec.sinks,
            attn_metadata=attn_metadata,
            header=header + section,
            layer=layer,
            window=spec.window,
            **kv_write.pool_arguments(pool, spec),
            SCALE=LOG2_E.value * spec.scale,
            IS_DECODE=plan.is_decode,
            IS_WIDE=section > 0,
            HAS_REACH=pool.has_reach and not plan.is_decode,
            QUERIES=tiling.queries,
            TOKENS=tiling.tokens,
            HAS_PDL=context.has_pdl,
            num_warps=tiling.tile.warps,
            num_stages=tiling.tile.stages,
        )
    if not plan.is_decode:
        shape = pool.heads, pool.head_dim, tiles.padded_dim(pool.head_dim)
        _merge[(4 * context.processors,)](out, parts, lse, attn_metadata, header, *shape)


@kernel
def _attend(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    counters: tl.tensor,
    source: tl.tensor,
    rotation: tl.tuple,
    sinks: tl.tensor,
    attn_metadata: tl.tensor,
    header: tl.tensor,
    layer: tl.tensor,
    window: tl.tensor,
    pages: tl.tensor,
    layers: tl.tensor,
    page_tables: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARD_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_FP8: tl.constexpr,
    BY_ROW: tl.constexpr,
    SCALE: tl.constexpr,
    IS_DECODE: tl.constexpr,
    IS_WIDE: tl.constexpr,
    HAS_REACH: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
    HAS_PDL: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    if HAS_PDL:
        gdc.gdc_launch_dependents()
    splits = tl.load(attn_metadata + header)
    tasks = (tl.load(attn_metadata + header + 1) - splits) // SPLIT_FIELDS * KV_HEADS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        split, kv_head = attn_metadata + splits + task // KV_HEADS * SPLIT_FIELDS, task % KV_HEADS
        row, rows = tl.load(split).to(tl.int64), tl.load(split + 1)
        begin, end = tl.load(split + 2), tl.load(split + 3)
        row_info = attn_metadata + HEADER_FIELDS + row * ROW_FIELDS
        start, kv_layer = tl.load(row_info), tl.load(row_info + 1) + layer
        table = page_tables + tl.load(row_info + 2).to(tl.int64) * max_pages
        keys = pages + keys_offset(0, layers, kv_layer, kv_head, KV_HEADS, SHARD_HEADS, STRIDE)
        page_size = layers * (KV_HEADS * 2 * STRIDE)

        query, element = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
        position, is_query = (start + query // GROUP)[:, None], query // GROUP < rows
        head = query // GROUP * HEADS + kv_head * GROUP + query % GROUP  # counted from `row`
        offsets, mask = head[:, None] * DIM + element, is_query[:, None] & (element < DIM)
        maximum = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total = tl.full((QUERIES,), 0, tl.float32)
        acc = tl.full((QUERIES, PADDED), 0, tl.float32)
        if sinks is not None:  # the first split alone starts its softmax from the sink
            has_sink = is_query & (tl.load(split + 4) == 0)
            maximum = tl.load(sinks + head % HEADS, has_sink, NO_SCORE) * LOG2_E
            total = has_sink.to(tl.float32)
        if IS_DECODE:
            # The split that ends with the new token stores its KV, and starts its softmax from it.
            qkv, is_last = source + row * ((HEADS + 2 * KV_HEADS) * DIM), end > start
            heads, angles = head[:, None], row if BY_ROW else start
            q = load_rotated(qkv + heads * DIM, element, mask, 0, heads, angles, rotation, DIM)
            at, is_new = qkv + (HEADS + kv_head) * DIM, is_last & (element < DIM)
            new_key = load_rotated(at, element, is_new, 1, 0, angles, rotation, DIM)
            new_value = tl.load(at + KV_HEADS * DIM + element, is_new, 0)
            target = keys + tl.load(table + start // PAGE).to(tl.int64) * page_size
            new_key, new_value = store_kv(
                target, start, new_key, new_value, is_last, element, DIM, STRIDE, IS_FP8
            )
            score = tl.where(is_last, tl.sum(q * new_key, axis=1) * SCALE, -INFINITY)
            before, maximum = maximum, tl.maximum(maximum, score)
            weight = tl.exp2(score - maximum)
            total = total * tl.exp2(before - maximum) + weight
            acc, end = weight[:, None] * new_value, tl.minimum(end, start)
        else:
            q = tl.load(source + row * (HEADS * DIM) + offsets, mask, 0)

        # Every query sees all tokens from `low` to `high`, so a wide tile masks only the others.
        softmax, kv, low, high = (maximum, total, acc), (keys, page_size, table), begin, begin
        common, last, ages = start + 1, position, window.to(tl.uint32)
        if HAS_REACH:  # a query counts ages from the last token that it sees
            common = tl.maximum(common, tl.load(row_info + 3))
            last = tl.maximum(position, common - 1)
            ages = ages + (last - position).to(tl.uint32)
        if IS_WIDE:
            low += tl.cdiv(tl.maximum(start + rows - begin - window, 0), TOKENS) * TOKENS
            high = low + tl.maximum(tl.minimum(end, common) - low, 0) // TOKENS * TOKENS
            for first in range(low, high, TOKENS):
                block = _load_block(kv, first, None, DIM, PADDED, STRIDE, TOKENS)
                softmax = _add_block(softmax, q, block, None, SCALE, IS_FP8)
        for at in range(begin, end - (high - low), TOKENS):
            first = at if at < low else at + (high - low)
            token = first + tl.arange(0, TOKENS)
            block = _load_block(kv, first, token < end, DIM, PADDED, STRIDE, TOKENS)
            # As an unsigned number, the age of a later token is beyond any window.
            age = last - tl.where(token < end, token, 2**31 - 1)[None, :]
            is_seen = age.to(tl.uint32, bitcast=True) < ages
            softmax = _add_block(softmax, q, block, is_seen, SCALE, IS_FP8)

        maximum, total, acc = softmax
        total = tl.where(total == 0, 1, total)  # a fully masked query keeps NO_SCORE as its maximum
        acc *= (1 / total)[:, None]
        first_part, count = tl.load(split + 5), tl.load(split + 6)
        if count == 1:
            tl.store(out + row * (HEADS * DIM) + offsets, acc, mask)
        else:
            part = first_part + tl.load(split + 4) * rows
            tl.store(parts + part * (HEADS * DIM) + offsets, acc, mask)
            tl.store(lse + part * HEADS + head, maximum + tl.log2(total), is_query)
            if IS_DECODE:  # noqa: SIM102, since only this test is made at compile time
                if _is_last_to_arrive(counters + first_part * KV_HEADS + kv_head, count):
                    for own in range(kv_head * GROUP, (kv_head + 1) * GROUP):
                        merged = out + (row * HEADS + own) * DIM
                        merge_head(
                            merged, parts, lse, first_part * HEADS + own, HEADS, count, DIM, PADDED
                        )


@helper
def _load_block(
    kv: tl.tuple,
    first: tl.tensor,
    is_token: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """Return the keys, the values and their scales, from the start of a page on.

    `kv` is a head's keys in page 0, the elements of a page, and the sequence's page table.
    """
    head_keys, page_size, table = kv
    index, element = tl.arange(0, TOKENS), tl.arange(0, PADDED)[None, :]
    if is_token is None:
        is_token = tl.full((TOKENS,), True, tl.int1)
    page = tl.load(table + first // PAGE + index // PAGE, is_token, 0)
    keys = head_keys + page.to(tl.int64) * page_size
    elements, mask = (keys + index % PAGE * DIM)[:, None] + element, is_token[:, None]
    if DIM < PADDED:
        mask &= element < DIM
    k, v = tl.load(elements, mask, 0), tl.load(elements + STRIDE, mask, 0)
    k_scales, v_scales = 1.0, 1.0
    if k.dtype == tl.uint8:
        k_scales = tl.load(scale_pointer(keys, index, DIM), is_token, 0)
        v_scales = tl.load(scale_pointer(keys + STRIDE, index, DIM), is_token, 0)
    return k, v, k_scales, v_scales


@helper
def _add_block(
    softmax: tl.tuple,
    q: tl.tensor,
    block: tl.tuple,
    is_seen: tl.tensor,
    SCALE: tl.constexpr,
    IS_FP8: tl.constexpr,
) -> tl.tuple:
    """Update each query's highest score, its total weight and its weighted sum of values."""
    maximum, total, acc = softmax
    k, v, k_scales, v_scales = block
    IS_QUANTIZED: tl.constexpr = k.dtype == tl.uint8
    if IS_QUANTIZED:
        k, k_scales = widen_kv(k, k_scales, IS_FP8, q.dtype)
        v, v_scales = widen_kv(v, v_scales, IS_FP8, q.dtype)
    scores = tl.dot(q, tl.trans(to_type(k, q.dtype)), input_precision="ieee")
    if IS_QUANTIZED:
        scores *= k_scales[None, :]
    if is_seen is not None:
        scores = tl.where(is_seen, scores, -INFINITY)
    new_max = tl.maximum(maximum, tl.max(scores, axis=1) * SCALE)
    weights, rescale = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(maximum - new_max)
    total = total * rescale + tl.sum(weights, axis=1)
    if IS_QUANTIZED and q.dtype == tl.float16:  # in which scaled weights could underflow
        v = (v.to(tl.float32) * v_scales[:, None]).to(q.dtype)
    elif IS_QUANTIZED:
        weights *= v_scales[None, :]
    acc *= rescale[:, None]
    acc = tl.dot(weights.to(q.dtype), to_type(v, q.dtype), acc, input_precision="ieee")
    return new_max, total, acc


@helper
def _is_last_to_arrive(counter: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The last of `count` programs sees all that the others have stored, and clears the counter."""
    tl.debug_barrier()  # one thread counts, once all have stored
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.debug_barrier()
    tl.store(counter, 0, is_last)
    return is_last


@kernel
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    attn_metadata: tl.tensor,
    header: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A task is one head of one row."""
    merges = tl.load(attn_metadata + header + 2)
    tasks = (tl.load(attn_metadata + header + 3) - merges) // MERGE_FIELDS * HEADS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        merge, head = attn_metadata + merges + task // HEADS * MERGE_FIELDS, task % HEADS
        merged = out + (tl.load(merge).to(tl.int64) * HEADS + head) * DIM
        first, stride = tl.load(merge + 1) * HEADS + head, tl.load(merge + 2) * HEADS
        merge_head(merged, parts, lse, first, stride, tl.load(merge + 3), DIM, PADDED)


@helper
def merge_head(
    merged: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Combine parts, weighted by their log-sum-exps. Loads skip this processor's own cache."""
    index, element = tl.arange(0, MAX_PARTS), tl.arange(0, PADDED)
    part, is_part = first + index * stride, index < count
    part_lse = tl.load(lse + part, is_part, -INFINITY, cache_modifier=".cg")
    weights = tl.exp2(part_lse - tl.max(part_lse, axis=0))
    mask = is_part[:, None] & (element < DIM)[None, :]
    values = tl.load(parts + part[:, None] * DIM + element[None, :], mask, 0, cache_modifier=".cg")
    acc = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(merged + element, acc, element < DIM)
