"""Attention that reads pages in place, for prompts and for decoding alike.

A task is one split (see `metadata`) for one KV head. The queries that share that head are stacked,
so every load serves them all, and the softmax is computed online over blocks of tokens.

A decode pass takes one launch, which also rotates, writes KV and merges. Any other pass has rows
that attend to each other, so its KV is written by a launch of its own.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc

from stage.kernels.base import AttentionSpec, KVPool
from stage.kernels.gpu import kv_write, metadata
from stage.kernels.gpu.eight_bits import widen
from stage.kernels.gpu.jit import INFINITY, PAGE, LaunchContext, helper, kernel
from stage.kernels.gpu.kv_write import (
    HEADER_FIELDS,
    ROW_FIELDS,
    keys_offset,
    load_rotated,
    scale_pointer,
    store_kv,
)

SPLIT_FIELDS = tl.constexpr(metadata.SPLIT_FIELDS)
MERGE_FIELDS = tl.constexpr(metadata.MERGE_FIELDS)
MAX_PARTS = tl.constexpr(metadata.MAX_PARTS)
# This is below every score yet finite, since a block may be fully masked and inf - inf is NaN.
NO_SCORE = tl.constexpr(-1e30)


def attend(
    context: LaunchContext,
    pool: KVPool,
    attn_metadata: Tensor,
    is_decode: bool,
    qkv: Tensor,
    layer: int,
    spec: AttentionSpec,
) -> Tensor:
    """Write the rows' KV and attend. Padding rows get no task, so their output is uninitialised."""
    assert qkv.is_contiguous()
    rotation, header = kv_write.Rotation.of(pool, spec), metadata.header(pool, spec.window)
    out = qkv.new_empty(len(qkv), pool.heads * pool.head_dim)
    if not is_decode:
        qkv = kv_write.rotate_and_store(pool, attn_metadata, qkv, layer, rotation)
    tilings = metadata.tilings(pool, context, qkv.dtype, is_decode)
    tilings = tilings[: 1 + (len(qkv) > metadata.NARROW_ROWS)]
    capacity = sum(tiling.max_parts for tiling in tilings) * pool.heads
    parts = qkv.new_empty(capacity, pool.head_dim, dtype=torch.float32)
    lse = qkv.new_empty(capacity, dtype=torch.float32)
    for section, tiling in enumerate(tilings):
        splits = min(tiling.target_splits, len(qkv) * metadata.MAX_PARTS)
        _attend[(splits * pool.kv_heads,)](
            *(out, parts, lse, context.counters, qkv, rotation if is_decode else None),
            *(attn_metadata, header, layer, spec.window),
            **kv_write.pool_arguments(pool),
            SCALE=math.log2(math.e) * spec.scale,
            SECTION=section,
            QUERIES=tiling.queries,
            TOKENS=tiling.tokens,
            HAS_PDL=context.has_pdl,
            num_warps=tiling.tile.warps,
            num_stages=tiling.tile.stages,
        )
    if not is_decode:
        shape = pool.heads, pool.head_dim, metadata.padded_dim(pool.head_dim)
        _merge[(4 * context.processors,)](out, parts, lse, attn_metadata, header, *shape)
    return out


@kernel
def _attend(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    counters: tl.tensor,
    source: tl.tensor,
    rotation: tl.tuple,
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
    SCALE: tl.constexpr,
    SECTION: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
    HAS_PDL: tl.constexpr,
) -> None:
    """`source` holds q, k and v in a decode pass, which has a `rotation`, and else rotated q."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    if HAS_PDL:
        gdc.gdc_launch_dependents()
    splits = tl.load(attn_metadata + header + SECTION)
    tasks = (tl.load(attn_metadata + header + SECTION + 1) - splits) // SPLIT_FIELDS * KV_HEADS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        split, kv_head = attn_metadata + splits + task // KV_HEADS * SPLIT_FIELDS, task % KV_HEADS
        row, rows = tl.load(split).to(tl.int64), tl.load(split + 1)
        begin, end = tl.load(split + 2), tl.load(split + 3)
        row_info = attn_metadata + HEADER_FIELDS + row * ROW_FIELDS
        start, kv_layer = tl.load(row_info), tl.load(row_info + 1) + layer
        table = page_tables + tl.load(row_info + 2).to(tl.int64) * max_pages

        query, element = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
        position, is_query = (start + query // GROUP)[:, None], query // GROUP < rows
        head = query // GROUP * HEADS + kv_head * GROUP + query % GROUP  # counted from `row`
        offsets, mask = head[:, None] * DIM + element, is_query[:, None] & (element < DIM)
        maximum = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total = tl.full((QUERIES,), 0, tl.float32)
        acc = tl.full((QUERIES, PADDED), 0, tl.float32)
        if rotation is None:
            q = tl.load(source + row * (HEADS * DIM) + offsets, mask, 0)
        else:
            # The split that ends with the new token stores its KV, and starts its softmax from it.
            qkv, is_last = source + row * ((HEADS + 2 * KV_HEADS) * DIM), end > start
            q = load_rotated(qkv + head[:, None] * DIM, element, mask, 0, start, rotation, DIM)
            at, is_new = qkv + (HEADS + kv_head) * DIM, is_last & (element < DIM)
            new_key = load_rotated(at, element, is_new, 1, start, rotation, DIM)
            new_value = tl.load(at + KV_HEADS * DIM + element, is_new, 0)
            new_page = tl.load(table + start // PAGE)
            target = pages + keys_offset(
                new_page, layers, kv_layer, kv_head, KV_HEADS, SHARD_HEADS, STRIDE
            )
            new_key, new_value = store_kv(
                target, start, new_key, new_value, is_last, element, DIM, STRIDE, IS_FP8
            )
            score = tl.where(is_last, tl.sum(q * new_key, axis=1) * SCALE, -INFINITY)
            maximum = tl.maximum(maximum, score)
            total = tl.exp2(score - maximum)
            acc, end = total[:, None] * new_value, tl.minimum(end, start)

        for first in range(begin, end, TOKENS):
            token = first + tl.arange(0, TOKENS)
            page = tl.load(table + token // PAGE, token < end, 0)
            keys = pages + keys_offset(
                page, layers, kv_layer, kv_head, KV_HEADS, SHARD_HEADS, STRIDE
            )
            elements = (keys + token % PAGE * DIM)[:, None] + element
            kv_mask = (token < end)[:, None] & (element < DIM)
            k, v = tl.load(elements, kv_mask, 0), tl.load(elements + STRIDE, kv_mask, 0)
            factor = SCALE
            if pages.dtype.element_ty == tl.uint8:
                k_scales = tl.load(scale_pointer(keys, token, DIM), token < end, 0)
                v_scales = tl.load(scale_pointer(keys + STRIDE, token, DIM), token < end, 0)
                k, factor = widen(k, IS_FP8).to(q.dtype), SCALE * k_scales[None, :]
                # Scaling the weights instead of the values could make them underflow in float16.
                v = (widen(v, IS_FP8) * v_scales[:, None]).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * factor
            age = position - token[None, :]
            is_seen = (age >= 0) & (age < window) & (token < end)[None, :]
            scores = tl.where(is_seen, scores, -INFINITY)
            new_max = tl.maximum(maximum, tl.max(scores, axis=1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(maximum - new_max)
            maximum, total = new_max, total * rescale + tl.sum(weights, axis=1)
            acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

        total = tl.where(total == 0, 1, total)  # a fully masked query keeps NO_SCORE as its maximum
        acc *= (1 / total)[:, None]
        first_part, count = tl.load(split + 5), tl.load(split + 6)
        if count == 1:
            tl.store(out + row * (HEADS * DIM) + offsets, acc, mask)
        else:
            part = first_part + tl.load(split + 4) * rows
            tl.store(parts + part * (HEADS * DIM) + offsets, acc, mask)
            tl.store(lse + part * HEADS + head, maximum + tl.log2(total), is_query)
            if rotation is not None:  # noqa: SIM102, since only this test is made at compile time
                if _is_last_to_arrive(counters + first_part * KV_HEADS + kv_head, count):
                    for own in range(kv_head * GROUP, (kv_head + 1) * GROUP):
                        merged = out + (row * HEADS + own) * DIM
                        _merge_head(
                            merged, parts, lse, first_part * HEADS + own, HEADS, count, DIM, PADDED
                        )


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
        _merge_head(merged, parts, lse, first, stride, tl.load(merge + 3), DIM, PADDED)


@helper
def _merge_head(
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
