"""Attention that reads pages in place, for prompts and for decoding alike.

A task is one piece of the plan for one KV head. The queries that share that head are stacked, so
every load serves them all, and the softmax is kept up to date as blocks of tokens go by.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.base import KVPool
from stage.kernels.gpu import metadata
from stage.kernels.gpu.jit import INFINITY, PAGE, kernel
from stage.kernels.gpu.kv_write import (
    HEADER_FIELDS,
    ROW_FIELDS,
    key_offset,
    page_shape,
    rotate_and_store,
)

PIECE_FIELDS = tl.constexpr(metadata.PIECE_FIELDS)
MERGE_FIELDS = tl.constexpr(metadata.MERGE_FIELDS)
MOST_PARTS = tl.constexpr(metadata.MOST_PARTS)
# Below every score, yet finite: a query may see nothing of a block, and inf - inf is NaN.
NO_SCORE = tl.constexpr(-1e30)


def attend(pool: KVPool, attn_metadata: Tensor, processors: int, qkv: Tensor, layer: int) -> Tensor:
    """Padding rows get no task, so their output is whatever the memory held."""
    queries = rotate_and_store(pool, attn_metadata, qkv, layer)
    tilings = metadata.tilings(pool, processors)[: 1 + (len(qkv) > metadata.NARROW_ROWS)]
    room = sum(tiling.most_parts for tiling in tilings) * pool.heads
    out, padded = torch.empty_like(queries), metadata.padded_dim(pool.head_dim)
    parts = qkv.new_empty(room, pool.head_dim, dtype=torch.float32)
    log_totals = qkv.new_empty(room, dtype=torch.float32)
    for section, tiling in enumerate(tilings):
        _attend[(tiling.wanted * pool.kv_heads,)](
            *(out, parts, log_totals, queries, pool.pages, attn_metadata, layer),
            **page_shape(pool),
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
    _merge[(4 * processors,)](
        out, parts, log_totals, attn_metadata, pool.heads, pool.head_dim, padded
    )
    return out


@kernel
def _attend(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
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
    pieces = tl.load(attn_metadata + SECTION)
    tasks = (tl.load(attn_metadata + SECTION + 1) - pieces) // PIECE_FIELDS * KV_HEADS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        piece, kv_head = attn_metadata + pieces + task // KV_HEADS * PIECE_FIELDS, task % KV_HEADS
        row, rows, part = tl.load(piece), tl.load(piece + 1), tl.load(piece + 4)
        begin, end = tl.load(piece + 2), tl.load(piece + 3)
        described = attn_metadata + HEADER_FIELDS + row * ROW_FIELDS
        kv_layer, table = tl.load(described + 1) + layer, attn_metadata + tl.load(described + 2)

        query, element = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
        position, is_query = (tl.load(described) + query // GROUP)[:, None], query // GROUP < rows
        head = query // GROUP * HEADS + kv_head * GROUP + query % GROUP  # counted from `row`
        within, inside = head[:, None] * DIM + element, is_query[:, None] & (element < DIM)
        q = tl.load(queries + row.to(tl.int64) * (HEADS * DIM) + within, inside, 0)

        top = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total = tl.full((QUERIES,), 0, tl.float32)
        mixed = tl.full((QUERIES, PADDED), 0, tl.float32)
        for first in range(begin, end, TOKENS):
            token = first + tl.arange(0, TOKENS)
            page = tl.load(table + token // PAGE, token < end, 0)
            offset = key_offset(page, kv_layer, kv_head, token, LAYERS, KV_HEADS, DIM)
            keys, stored = (
                pages + offset[:, None] + element,
                (token < end)[:, None] & (element < DIM),
            )
            k, v = tl.load(keys, stored, 0), tl.load(keys + PAGE * DIM, stored, 0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
            age = position - token[None, :]
            scores = tl.where((age >= 0) & (age < WINDOW), scores, -INFINITY)
            new_top = tl.maximum(top, tl.max(scores, axis=1))
            weights, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * fading + tl.sum(weights, axis=1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")

        total = tl.where(total == 0, 1, total)  # `top` still says that the query saw nothing here
        mixed *= (1 / total)[:, None]
        if part < 0:
            tl.store(out + row.to(tl.int64) * (HEADS * DIM) + within, mixed, inside)
        else:
            tl.store(parts + part * (HEADS * DIM) + within, mixed, inside)
            tl.store(log_totals + part * HEADS + head, top + tl.log2(total), is_query)


@kernel
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    attn_metadata: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A task is one head of one row."""
    merges = tl.load(attn_metadata + 2)
    tasks = (tl.load(attn_metadata + 3) - merges) // MERGE_FIELDS * HEADS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        merge, head = attn_metadata + merges + task // HEADS * MERGE_FIELDS, task % HEADS
        index, element = tl.arange(0, MOST_PARTS), tl.arange(0, PADDED)
        part = (tl.load(merge + 1) + index * tl.load(merge + 2)) * HEADS + head
        is_part = index < tl.load(merge + 3)
        logs = tl.load(log_totals + part, is_part, -INFINITY)
        weights = tl.exp2(logs - tl.max(logs, axis=0))
        inside = is_part[:, None] & (element < DIM)[None, :]
        values = tl.load(parts + part[:, None] * DIM + element[None, :], inside, 0)
        mixed = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
        target = out + (tl.load(merge).to(tl.int64) * HEADS + head) * DIM
        tl.store(target + element, mixed, element < DIM)
