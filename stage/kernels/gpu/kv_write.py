"""Writing KV: RoPE on its way into the pages, and the copy to the loops that a token skips.

A head's block in a page holds its 16 keys and then its 16 values, each in one run.
"""

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.base import KVPool
from stage.kernels.gpu import metadata
from stage.kernels.gpu.jit import (
    BLOCK_ELEMENTS,
    INFINITY,
    PAGE,
    blocks,
    helper,
    kernel,
    power_of_two,
)

HEADER_FIELDS, ROW_FIELDS = tl.constexpr(metadata.HEADER_FIELDS), tl.constexpr(metadata.ROW_FIELDS)


def page_shape(pool: KVPool) -> dict[str, int]:
    return {"LAYERS": pool.pages.shape[1], "KV_HEADS": pool.kv_heads, "DIM": pool.head_dim}


@helper
def key_offset(
    page: tl.tensor,
    layer: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """In elements. The token's value lies `PAGE * DIM` further on."""
    within = (layer * KV_HEADS + head) * (2 * PAGE) + position % PAGE
    return (page.to(tl.int64) * (LAYERS * KV_HEADS * 2 * PAGE) + within) * DIM


def rotate_and_store(pool: KVPool, attn_metadata: Tensor, qkv: Tensor, layer: int) -> Tensor:
    """Return the rotated queries."""
    assert qkv.is_contiguous()
    rows, half = len(qkv), power_of_two(pool.head_dim // 2)
    queries = qkv.new_empty(rows, pool.heads * pool.head_dim)
    together = max(1, BLOCK_ELEMENTS // 4 // half)
    _rotate_and_store[(blocks(rows * (pool.heads + pool.kv_heads), together),)](
        *(queries, pool.pages, qkv, pool.cos_sin_cache, attn_metadata, rows, layer),
        **page_shape(pool),
        HEADS=pool.heads,
        HALF=half,
        TOGETHER=together,
    )
    return queries


@kernel
def _rotate_and_store(
    queries: tl.tensor,
    pages: tl.tensor,
    qkv: tl.tensor,
    cos_sin_cache: tl.tensor,
    attn_metadata: tl.tensor,
    rows: tl.tensor,
    layer: tl.tensor,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """A program takes a run of heads, of queries and keys alike. A key brings its value."""
    index = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    row, head = (index // (HEADS + KV_HEADS)).to(tl.int64), index % (HEADS + KV_HEADS)
    pair = tl.arange(0, HALF)[None, :]
    inside = (row < rows) & (pair < DIM // 2)
    described = attn_metadata + HEADER_FIELDS + tl.minimum(row, rows - 1) * ROW_FIELDS
    position, plane, table = tl.load(described), tl.load(described + 1), tl.load(described + 2)

    angles = cos_sin_cache + position.to(tl.int64) * DIM + pair
    cos, sin = tl.load(angles, inside), tl.load(angles + DIM // 2, inside)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + pair
    u, v = tl.load(source, inside).to(tl.float32), tl.load(source + DIM // 2, inside).to(tl.float32)

    query, is_query = queries + (row * HEADS + head) * DIM + pair, inside & (head < HEADS)
    page, is_key = tl.load(attn_metadata + table + position // PAGE), inside & (head >= HEADS)
    key = pages + key_offset(page, plane + layer, head - HEADS, position, LAYERS, KV_HEADS, DIM)
    for half in tl.static_range(2):
        rotated, at = u * cos - v * sin if half == 0 else v * cos + u * sin, half * (DIM // 2)
        tl.store(query + at, rotated, is_query)
        # A weight of 0 would not hide a value's NaN from the rows before it, so its key takes it.
        value = tl.load(source + KV_HEADS * DIM + at, is_key, 0).to(tl.float32)
        is_finite = tl.abs(value) < INFINITY
        tl.store(key + pair + at, tl.where(is_finite, rotated, value - value), is_key)
        tl.store(key + pair + at + PAGE * DIM, tl.where(is_finite, value, 0), is_key)


def copy_kv(pool: KVPool, copies: Tensor, layers: int) -> None:
    assert copies.dtype == torch.int32 and copies.is_contiguous()
    padded = power_of_two(pool.head_dim)
    together = max(1, BLOCK_ELEMENTS // padded)
    _copy_kv[len(copies), blocks(layers * pool.kv_heads * 2, together)](
        pool.pages, copies, **page_shape(pool), RUN=layers, PADDED=padded, TOGETHER=together
    )


@kernel
def _copy_kv(
    pages: tl.tensor,
    copies: tl.tensor,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    RUN: tl.constexpr,
    PADDED: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """Through all layers and heads, a token's keys and values alternate at one distance."""
    copy = copies + tl.program_id(0) * 4
    page, token, first = tl.load(copy), tl.load(copy + 1), tl.load(copy + 2)
    vector = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    inside = (vector < RUN * KV_HEADS * 2) & (element < DIM)
    at = pages + key_offset(page, first, 0, token, LAYERS, KV_HEADS, DIM)
    at += vector * (PAGE * DIM) + element
    stored = tl.load(at, inside)
    for _ in range(tl.load(copy + 3)):
        at += RUN * KV_HEADS * 2 * PAGE * DIM
        tl.store(at, stored, inside)
