"""Writing KV: RoPE fused with the write to the pages, and the copy to loops that a token skips.

A head's block in a page holds its 16 keys and then its 16 values, each of them contiguous.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.base import AttentionSpec, KVPool
from stage.kernels.gpu import jit, metadata
from stage.kernels.gpu.jit import INFINITY, PAGE, cdiv, helper, kernel, next_power_of_2

HEADER_FIELDS, ROW_FIELDS = tl.constexpr(metadata.HEADER_FIELDS), tl.constexpr(metadata.ROW_FIELDS)


class Rotation(NamedTuple):
    """What turns a head of q or k into the one that attends."""

    cos_sin_cache: Tensor
    norm_weights: Tensor | None
    eps: float

    @classmethod
    def of(cls, pool: KVPool, spec: AttentionSpec) -> "Rotation":
        return cls(pool.cos_sin_cache[spec.rope_table], *(spec.qk_norm or (None, 0.0)))


def pool_arguments(pool: KVPool) -> dict[str, object]:
    return {
        "pages": pool.pages,
        "layers": pool.pages.shape[1],
        "page_tables": pool.page_tables,
        "max_pages": pool.page_tables.shape[1],
        "HEADS": pool.heads,
        "KV_HEADS": pool.kv_heads,
        "DIM": pool.head_dim,
        "PADDED": metadata.padded_dim(pool.head_dim),
    }


@helper
def key_offset(
    page: tl.tensor,
    layers: tl.tensor,
    layer: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Return the offset of a token's key, in elements. Its value lies `PAGE * DIM` further on."""
    block = (page.to(tl.int64) * layers + layer) * KV_HEADS + head
    return (block * (2 * PAGE) + position % PAGE) * DIM


@helper
def load_rotated(
    heads: tl.tensor,
    element: tl.tensor,
    mask: tl.tensor,
    is_key: tl.tensor,
    position: tl.tensor,
    rotation: tl.tuple,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Load heads of q or k, and return them normalised and rotated, in their own type."""
    HALF: tl.constexpr = DIM // 2
    partner = (element + HALF) % DIM
    own = tl.load(heads + element, mask, 0).to(tl.float32)
    other = tl.load(heads + partner, mask, 0).to(tl.float32)
    if rotation.norm_weights is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1) / DIM + rotation.eps)[:, None]
        weights = rotation.norm_weights + is_key * DIM
        own = (own * scale * tl.load(weights + element % DIM)).to(heads.dtype.element_ty)
        other = (other * scale * tl.load(weights + partner)).to(heads.dtype.element_ty)
    cos_sin = rotation.cos_sin_cache + position.to(tl.int64) * DIM + element % HALF
    cos, sin = tl.load(cos_sin), tl.load(cos_sin + HALF)
    return (own * cos + other * tl.where(element < HALF, -sin, sin)).to(heads.dtype.element_ty)


@helper
def store_kv(
    target: tl.tensor, key: tl.tensor, value: tl.tensor, mask: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    """Write keys and their values to a page, and return both as stored.

    A weight of 0 would not hide a non-finite value from earlier rows, so its key gets a NaN.
    """
    key, value = key.to(tl.float32), value.to(tl.float32)
    is_finite = tl.abs(value) < INFINITY
    key, value = tl.where(is_finite, key, value - value), tl.where(is_finite, value, 0)
    tl.store(target, key, mask)
    tl.store(target + PAGE * DIM, value, mask)
    return key, value


def rotate_and_store(
    pool: KVPool, attn_metadata: Tensor, qkv: Tensor, layer: int, rotation: Rotation
) -> Tensor:
    """Write v and the rotated k to their pages, and return the rotated queries."""
    rows, block = len(qkv), max(1, jit.BLOCK_ELEMENTS // 2 // metadata.padded_dim(pool.head_dim))
    queries = qkv.new_empty(rows, pool.heads * pool.head_dim)
    _rotate_and_store[(cdiv(rows * (pool.heads + pool.kv_heads), block),)](
        queries, qkv, rotation, attn_metadata, rows, layer, **pool_arguments(pool), BLOCK=block
    )
    return queries


@kernel
def _rotate_and_store(
    queries: tl.tensor,
    qkv: tl.tensor,
    rotation: tl.tuple,
    attn_metadata: tl.tensor,
    rows: tl.tensor,
    layer: tl.tensor,
    pages: tl.tensor,
    layers: tl.tensor,
    page_tables: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program rotates a block of query and key heads, and stores each key's value with it."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, head = (index // (HEADS + KV_HEADS)).to(tl.int64), index % (HEADS + KV_HEADS)
    element = tl.arange(0, PADDED)[None, :]
    mask, is_key = (row < rows) & (element < DIM), head >= HEADS
    row_info = attn_metadata + HEADER_FIELDS + tl.minimum(row, rows - 1) * ROW_FIELDS
    position, plane, slot = tl.load(row_info), tl.load(row_info + 1), tl.load(row_info + 2)

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    rotated = load_rotated(source, element, mask, is_key, position, rotation, DIM)
    tl.store(queries + (row * HEADS + head) * DIM + element, rotated, mask & (head < HEADS))
    page = tl.load(page_tables + slot.to(tl.int64) * max_pages + position // PAGE)
    key = pages + key_offset(page, layers, plane + layer, head - HEADS, position, KV_HEADS, DIM)
    value = tl.load(source + KV_HEADS * DIM + element, mask & is_key, 0)
    store_kv(key + element, rotated, value, mask & is_key, DIM)


def copy_kv(pool: KVPool, copies: Tensor, layers: int) -> None:
    assert copies.dtype == torch.int32 and copies.is_contiguous()
    padded, vectors = next_power_of_2(pool.head_dim), layers * pool.kv_heads * 2
    block = max(1, jit.BLOCK_ELEMENTS // padded)
    _copy_kv[len(copies), cdiv(vectors, block)](
        pool.pages,
        pool.pages.shape[1],
        copies,
        vectors,
        pool.kv_heads,
        pool.head_dim,
        padded,
        block,
    )


@kernel
def _copy_kv(
    pages: tl.tensor,
    layers: tl.tensor,
    copies: tl.tensor,
    vectors: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token's keys and values in a plane are `vectors` at one stride, across heads and layers."""
    copy = copies + tl.program_id(0) * 4
    page, token, first = tl.load(copy), tl.load(copy + 1), tl.load(copy + 2)
    vector = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    mask = (vector < vectors) & (element < DIM)
    at = pages + key_offset(page, layers, first, 0, token, KV_HEADS, DIM)
    at += vector * (PAGE * DIM) + element
    stored = tl.load(at, mask)
    for _ in range(tl.load(copy + 3)):
        at += vectors * (PAGE * DIM)
        tl.store(at, stored, mask)
