"""Attention that reads pages in place, for prompts and for decoding alike.

A task is one split (see `metadata`) for one KV head. The queries that share that head are stacked,
so every load serves them all, and the softmax is computed online over blocks of tokens.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.base import KVPool
from stage.kernels.gpu import kv_write, metadata
from stage.kernels.gpu.jit import INFINITY, PAGE, kernel
from stage.kernels.gpu.kv_write import HEADER_FIELDS, ROW_FIELDS, key_offset

SPLIT_FIELDS = tl.constexpr(metadata.SPLIT_FIELDS)
MERGE_FIELDS = tl.constexpr(metadata.MERGE_FIELDS)
MAX_PARTS = tl.constexpr(metadata.MAX_PARTS)
# This is below every score yet finite, since a block may be fully masked and inf - inf is NaN.
NO_SCORE = tl.constexpr(-1e30)


def attend(pool: KVPool, attn_metadata: Tensor, processors: int, qkv: Tensor, layer: int) -> Tensor:
    """Write the rows' KV and attend. Padding rows get no task, so their output is uninitialised."""
    queries = kv_write.rotate_and_store(pool, attn_metadata, qkv, layer)
    tilings = metadata.tilings(pool, processors)[: 1 + (len(qkv) > metadata.NARROW_ROWS)]
    capacity = sum(tiling.max_parts for tiling in tilings) * pool.heads
    out, padded = torch.empty_like(queries), metadata.padded_dim(pool.head_dim)
    parts = qkv.new_empty(capacity, pool.head_dim, dtype=torch.float32)
    lse = qkv.new_empty(capacity, dtype=torch.float32)
    for section, tiling in enumerate(tilings):
        _attend[(tiling.target_splits * pool.kv_heads,)](
            *(out, parts, lse, queries, pool.pages, attn_metadata, layer),
            **kv_write.page_shape(pool),
            HEADS=pool.heads,
            PADDED=padded,
            WINDOW=pool.window,
            SCALE=math.log2(math.e) / math.sqrt(pool.head_dim),
            SECTION=section,
            QUERIES=tiling.queries,
            TOKENS=tiling.tokens,
            num_warps=tiling.warps,
            num_stages=3,
        )
    _merge[(4 * processors,)](out, parts, lse, attn_metadata, pool.heads, pool.head_dim, padded)
    return out


@kernel
def _attend(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    queries: tl.tensor,
    pages: tl.tensor,
    attn_metadata: tl.tensor,
    layer: tl.tensor,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    SECTION: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    splits = tl.load(attn_metadata + SECTION)
    tasks = (tl.load(attn_metadata + SECTION + 1) - splits) // SPLIT_FIELDS * KV_HEADS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        split, kv_head = attn_metadata + splits + task // KV_HEADS * SPLIT_FIELDS, task % KV_HEADS
        row, rows, part = tl.load(split), tl.load(split + 1), tl.load(split + 4)
        begin, end = tl.load(split + 2), tl.load(split + 3)
        row_info = attn_metadata + HEADER_FIELDS + row * ROW_FIELDS
        kv_layer, table = tl.load(row_info + 1) + layer, attn_metadata + tl.load(row_info + 2)

        query, element = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
        position, is_query = (tl.load(row_info) + query // GROUP)[:, None], query // GROUP < rows
        head = query // GROUP * HEADS + kv_head * GROUP + query % GROUP  # counted from `row`
        offsets, mask = head[:, None] * DIM + element, is_query[:, None] & (element < DIM)
        q = tl.load(queries + row.to(tl.int64) * (HEADS * DIM) + offsets, mask, 0)

        maximum = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total = tl.full((QUERIES,), 0, tl.float32)
        acc = tl.full((QUERIES, PADDED), 0, tl.float32)
        for first in range(begin, end, TOKENS):
            token = first + tl.arange(0, TOKENS)
            page = tl.load(table + token // PAGE, token < end, 0)
            offset = key_offset(page, kv_layer, kv_head, token, LAYERS, KV_HEADS, DIM)
            keys = pages + offset[:, None] + element
            kv_mask = (token < end)[:, None] & (element < DIM)
            k, v = tl.load(keys, kv_mask, 0), tl.load(keys + PAGE * DIM, kv_mask, 0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
            age = position - token[None, :]
            scores = tl.where((age >= 0) & (age < WINDOW), scores, -INFINITY)
            new_max = tl.maximum(maximum, tl.max(scores, axis=1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(maximum - new_max)
            maximum, total = new_max, total * rescale + tl.sum(weights, axis=1)
            acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

        total = tl.where(total == 0, 1, total)  # a fully masked query keeps NO_SCORE as its maximum
        acc *= (1 / total)[:, None]
        if part < 0:
            tl.store(out + row.to(tl.int64) * (HEADS * DIM) + offsets, acc, mask)
        else:
            tl.store(parts + part * (HEADS * DIM) + offsets, acc, mask)
            tl.store(lse + part * HEADS + head, maximum + tl.log2(total), is_query)


@kernel
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    attn_metadata: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Combine parts, weighted by their log-sum-exps. A task is one head of one row."""
    merges = tl.load(attn_metadata + 2)
    tasks = (tl.load(attn_metadata + 3) - merges) // MERGE_FIELDS * HEADS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        merge, head = attn_metadata + merges + task // HEADS * MERGE_FIELDS, task % HEADS
        index, element = tl.arange(0, MAX_PARTS), tl.arange(0, PADDED)
        part = (tl.load(merge + 1) + index * tl.load(merge + 2)) * HEADS + head
        is_part = index < tl.load(merge + 3)
        part_lse = tl.load(lse + part, is_part, -INFINITY)
        weights = tl.exp2(part_lse - tl.max(part_lse, axis=0))
        mask = is_part[:, None] & (element < DIM)[None, :]
        values = tl.load(parts + part[:, None] * DIM + element[None, :], mask, 0)
        acc = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
        target = out + (tl.load(merge).to(tl.int64) * HEADS + head) * DIM
        tl.store(target + element, acc, element < DIM)
