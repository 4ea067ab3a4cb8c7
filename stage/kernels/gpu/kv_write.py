"""Writing KV: RoPE fused with the write to the pages, and the copy to loops that a token skips.

A head's block in a page holds its 16 keys and then its 16 values, each of them contiguous.
"""

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.base import KVPool
from stage.kernels.gpu import jit, metadata
from stage.kernels.gpu.jit import INFINITY, PAGE, cdiv, helper, kernel, next_power_of_2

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
    """Return the offset of a token's key, in elements. Its value lies `PAGE * DIM` further on."""
    in_page = (layer * KV_HEADS + head) * (2 * PAGE) + position % PAGE
    return (page.to(tl.int64) * (LAYERS * KV_HEADS * 2 * PAGE) + in_page) * DIM


def rotate_and_store(pool: KVPool, attn_metadata: Tensor, qkv: Tensor, layer: int) -> Tensor:
    """Write v and the rotated k to their pages, and return the rotated queries."""
    assert qkv.is_contiguous()
    rows, half = len(qkv), next_power_of_2(pool.head_dim // 2)
    queries = qkv.new_empty(rows, pool.heads * pool.head_dim)
    block = max(1, jit.BLOCK_ELEMENTS // 4 // half)
    _rotate_and_store[(cdiv(rows * (pool.heads + pool.kv_heads), block),)](
        *(queries, pool.pages, qkv, pool.cos_sin_cache, attn_metadata, rows, layer),
        **page_shape(pool),
        HEADS=pool.heads,
        HALF=half,
        BLOCK=block,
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
    BLOCK: tl.constexpr,
) -> None:
    """Each program rotates a block of query and key heads, and stores each key's value with it."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, head = (index // (HEADS + KV_HEADS)).to(tl.int64), index % (HEADS + KV_HEADS)
    pair = tl.arange(0, HALF)[None, :]
    mask = (row < rows) & (pair < DIM // 2)
    row_info = attn_metadata + HEADER_FIELDS + tl.minimum(row, rows - 1) * ROW_FIELDS
    position, plane, table = tl.load(row_info), tl.load(row_info + 1), tl.load(row_info + 2)

    cos_sin = cos_sin_cache + position.to(tl.int64) * DIM + pair
    cos, sin = tl.load(cos_sin, mask), tl.load(cos_sin + DIM // 2, mask)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + pair
    u, v = tl.load(source, mask).to(tl.float32), tl.load(source + DIM // 2, mask).to(tl.float32)

    query, is_query = queries + (row * HEADS + head) * DIM + pair, mask & (head < HEADS)
    page, is_key = tl.load(attn_metadata + table + position // PAGE), mask & (head >= HEADS)
    key = pages + key_offset(page, plane + layer, head - HEADS, position, LAYERS, KV_HEADS, DIM)
    for half in tl.static_range(2):
        rotated, at = u * cos - v * sin if half == 0 else v * cos + u * sin, half * (DIM // 2)
        tl.store(query + at, rotated, is_query)
        # A weight of 0 would not mask a non-finite value from earlier rows, so its key gets a NaN.
        value = tl.load(source + KV_HEADS * DIM + at, is_key, 0).to(tl.float32)
        is_finite = tl.abs(value) < INFINITY
        tl.store(key + pair + at, tl.where(is_finite, rotated, value - value), is_key)
        tl.store(key + pair + at + PAGE * DIM, tl.where(is_finite, value, 0), is_key)


def copy_kv(pool: KVPool, copies: Tensor, layers: int) -> None:
    assert copies.dtype == torch.int32 and copies.is_contiguous()
    padded = next_power_of_2(pool.head_dim)
    block = max(1, jit.BLOCK_ELEMENTS // padded)
    _copy_kv[len(copies), cdiv(layers * pool.kv_heads * 2, block)](
        pool.pages, copies, **page_shape(pool), PLANE_LAYERS=layers, PADDED=padded, BLOCK=block
    )


@kernel
def _copy_kv(
    pages: tl.tensor,
    copies: tl.tensor,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PLANE_LAYERS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token's keys and values alternate at one stride, across all heads and layers."""
    copy = copies + tl.program_id(0) * 4
    page, token, first = tl.load(copy), tl.load(copy + 1), tl.load(copy + 2)
    vector = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    mask = (vector < PLANE_LAYERS * KV_HEADS * 2) & (element < DIM)
    at = pages + key_offset(page, first, 0, token, LAYERS, KV_HEADS, DIM)
    at += vector * (PAGE * DIM) + element
    stored = tl.load(at, mask)
    for _ in range(tl.load(copy + 3)):
        at += PLANE_LAYERS * KV_HEADS * 2 * PAGE * DIM
        tl.store(at, stored, mask)
