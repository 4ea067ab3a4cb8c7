"""Writing KV: RoPE fused with the write to the pages, and the copy to loops that a token skips.

A head's block in a page holds its 16 keys and then its 16 values, each of them contiguous. In
8-bit KV, which kernels see as bytes, each 16 are followed by their scales.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stage.cache import layout
from stage.kernels.base import AttentionSpec, KVPool
from stage.kernels.gpu import jit
from stage.kernels.gpu.attention import metadata, tiles
from stage.kernels.gpu.conversions import quantize_rows, widen_kv
from stage.kernels.gpu.jit import INFINITY, PAGE, cdiv, helper, kernel, next_power_of_2
from stage.kernels.quantization import FP8

HEADER_FIELDS, ROW_FIELDS = tl.constexpr(metadata.HEADER_FIELDS), tl.constexpr(metadata.ROW_FIELDS)
SCALE_BYTES = tl.constexpr(layout.SCALE_BYTES)


class Rotation(NamedTuple):
    """What turns a head of q or k into the one that attends."""

    cos_sin_cache: Tensor
    norm_weights: Tensor | None = None
    eps: float = 0.0
    query_cos_sin_cache: Tensor | None = None
    query_scales: Tensor | None = None

    @classmethod
    def of(cls, pool: KVPool, spec: AttentionSpec) -> "Rotation":
        tables, (weights, eps) = pool.cos_sin_cache, spec.qk_norm or (None, 0.0)
        of_queries = None if spec.query_table is None else tables[spec.query_table]
        return cls(tables[spec.rope_table], weights, eps, of_queries, spec.query_scales)


def pool_arguments(pool: KVPool, spec: AttentionSpec) -> dict[str, object]:
    return {
        "pages": _pages(pool),
        "layers": pool.layers,
        "page_tables": pool.page_tables[spec.cache_group],
        "max_pages": pool.page_tables.shape[2],
        "HEADS": pool.heads,
        "KV_HEADS": pool.kv_heads,
        "SHARD_HEADS": pool.shard_heads,
        "DIM": pool.head_dim,
        "PADDED": tiles.padded_dim(pool.head_dim),
        "STRIDE": _stride(pool),
        "IS_FP8": pool.pages.dtype == FP8,
        "BY_ROW": pool.rotates_by_row,
    }


def _pages(pool: KVPool) -> Tensor:
    return pool.pages.view(torch.uint8) if pool.is_quantized else pool.pages


def _stride(pool: KVPool) -> int:
    """Return the distance from a head's 16 keys to its 16 values, in elements."""
    return pool.pages.stride(-3)


@helper
def keys_offset(
    page: tl.tensor,
    layers: tl.tensor,
    layer: tl.tensor,
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARD_HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Return the offset of a head's 16 keys, in elements. Its values lie `STRIDE` further on."""
    shard = tl.cast(page, tl.int64) * (KV_HEADS // SHARD_HEADS) + head // SHARD_HEADS
    return ((shard * layers + layer) * SHARD_HEADS + head % SHARD_HEADS) * (2 * STRIDE)


@helper
def scale_pointer(vectors: tl.tensor, position: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Return where a token's scale is, given the start of the 16 keys or values with its own."""
    return (vectors + PAGE * DIM).to(tl.pointer_type(tl.float32)) + position % PAGE


@helper
def _store_vectors(
    vectors: tl.tensor,
    position: tl.tensor,
    x: tl.tensor,
    is_token: tl.tensor,
    element: tl.tensor,
    DIM: tl.constexpr,
    IS_FP8: tl.constexpr,
) -> tl.tensor:
    """Write keys or values, each to the 16 at `vectors`, and return them as stored."""
    stored = x
    if vectors.dtype.element_ty == tl.uint8:
        stored, scales = quantize_rows(x, IS_FP8)
        at = scale_pointer(vectors, position, DIM)
        tl.store(tl.broadcast_to(at, scales.shape), scales, is_token)
        x, scales = widen_kv(stored, scales, IS_FP8, tl.float32)
        x = x.to(tl.float32) * scales
    tl.store(vectors + position % PAGE * DIM + element, stored, is_token & (element < DIM))
    return x


@helper
def load_rotated(
    heads: tl.tensor,
    element: tl.tensor,
    mask: tl.tensor,
    is_key: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    rotation: tl.tuple,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Load heads of q or k, and return them normalised, rotated and scaled, in their own type."""
    HALF: tl.constexpr = DIM // 2
    partner = (element + HALF) % DIM
    own = tl.load(heads + element, mask, 0).to(tl.float32)
    other = tl.load(heads + partner, mask, 0).to(tl.float32)
    if rotation.norm_weights is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1) / DIM + rotation.eps)[:, None]
        weights = rotation.norm_weights + is_key * DIM
        own = (own * scale * tl.load(weights + element % DIM)).to(heads.dtype.element_ty)
        other = (other * scale * tl.load(weights + partner)).to(heads.dtype.element_ty)
    pair = position.to(tl.int64) * DIM + element % HALF
    cos_sin = rotation.cos_sin_cache + pair
    cos, sin = tl.load(cos_sin), tl.load(cos_sin + HALF)
    if rotation.query_cos_sin_cache is not None:
        cos_sin = rotation.query_cos_sin_cache + pair
        cos = tl.where(is_key != 0, cos, tl.load(cos_sin))
        sin = tl.where(is_key != 0, sin, tl.load(cos_sin + HALF))
    rotated = own * cos + other * tl.where(element < HALF, -sin, sin)
    if rotation.query_scales is not None:
        rotated *= tl.load(rotation.query_scales + head * DIM + element, mask & (is_key == 0), 1)
    return rotated.to(heads.dtype.element_ty)


@helper
def store_kv(
    keys: tl.tensor,
    position: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    is_token: tl.tensor,
    element: tl.tensor,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_FP8: tl.constexpr,
) -> tl.tuple:
    """Write keys and their values to a page, and return both as stored.

    A weight of 0 would not hide a non-finite value from earlier rows, so its key gets a NaN.
    """
    key, value = key.to(tl.float32), value.to(tl.float32)
    is_finite = tl.abs(value) < INFINITY
    key, value = tl.where(is_finite, key, value - value), tl.where(is_finite, value, 0)
    key = _store_vectors(keys, position, key, is_token, element, DIM, IS_FP8)
    value = _store_vectors(keys + STRIDE, position, value, is_token, element, DIM, IS_FP8)
    return key, value


def rotate_and_store(
    pool: KVPool, attn_metadata: Tensor, qkv: Tensor, layer: int, spec: AttentionSpec
) -> Tensor:
    """Write v and the rotated k to their pages, and return the rotated queries."""
    rows, block = len(qkv), max(1, jit.BLOCK_ELEMENTS // 2 // tiles.padded_dim(pool.head_dim))
    queries, rotation = qkv.new_empty(rows, pool.heads * pool.head_dim), Rotation.of(pool, spec)
    _rotate_and_store[(cdiv(rows * (pool.heads + pool.kv_heads), block),)](
        queries,
        qkv,
        rotation,
        attn_metadata,
        rows,
        layer,
        **pool_arguments(pool, spec),
        BLOCK=block,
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
    SHARD_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_FP8: tl.constexpr,
    BY_ROW: tl.constexpr,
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
    angles = tl.minimum(row, rows - 1) if BY_ROW else position
    rotated = load_rotated(source, element, mask, is_key, head, angles, rotation, DIM)
    tl.store(queries + (row * HEADS + head) * DIM + element, rotated, mask & (head < HEADS))
    page = tl.load(page_tables + slot.to(tl.int64) * max_pages + position // PAGE)
    keys = pages + keys_offset(
        page, layers, plane + layer, head - HEADS, KV_HEADS, SHARD_HEADS, STRIDE
    )
    value = tl.load(source + KV_HEADS * DIM + element, mask & is_key, 0)
    store_kv(keys, position, rotated, value, (row < rows) & is_key, element, DIM, STRIDE, IS_FP8)


def copy_kv(pool: KVPool, copies: Tensor, layers: int) -> None:
    assert copies.dtype == torch.int32 and copies.is_contiguous()
    padded, vectors = next_power_of_2(pool.head_dim), layers * pool.kv_heads * 2
    block = max(1, jit.BLOCK_ELEMENTS // padded)
    _copy_kv[len(copies), cdiv(vectors, block)](
        _pages(pool),
        pool.layers,
        copies,
        vectors,
        pool.kv_heads,
        pool.shard_heads,
        pool.head_dim,
        padded,
        _stride(pool),
        block,
    )


@kernel
def _copy_kv(
    pages: tl.tensor,
    layers: tl.tensor,
    copies: tl.tensor,
    vectors: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARD_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token has `vectors` keys and values in a plane, across its layers and heads."""
    copy = copies + tl.program_id(0) * 4
    page, token, first = tl.load(copy), tl.load(copy + 1), tl.load(copy + 2)
    vector = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    layer, head = first + vector // (2 * KV_HEADS), vector // 2 % KV_HEADS
    sources = (
        pages
        + keys_offset(page, layers, layer, head, KV_HEADS, SHARD_HEADS, STRIDE)
        + vector % 2 * STRIDE
    )
    is_vector, planes = vector < vectors, tl.load(copy + 3)
    distance = vectors // KV_HEADS * SHARD_HEADS * STRIDE
    _replicate(sources + token * DIM + element, is_vector & (element < DIM), planes, distance)
    if pages.dtype.element_ty == tl.uint8:
        _replicate(scale_pointer(sources, token, DIM), is_vector, planes, distance // SCALE_BYTES)


@helper
def _replicate(at: tl.tensor, mask: tl.tensor, times: tl.tensor, distance: tl.tensor) -> None:
    stored = tl.load(at, mask)
    for _ in range(times):
        at += distance
        tl.store(at, stored, mask)
