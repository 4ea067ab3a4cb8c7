"""The Triton kernels of attention over latent KV.

A page holds each token's vector in one piece, and all heads share it. So a program takes some heads
of one row, and finds each token by its own position, whether the tokens are chosen or not.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.base import KVPool, ModelShape, SharedKey
from stage.kernels.gpu.attention import metadata
from stage.kernels.gpu.attention.kv_write import ROW_FIELDS, Rotation, load_rotated
from stage.kernels.gpu.attention.paged import LOG2_E, NO_SCORE, merge_head
from stage.kernels.gpu.attention.tiles import padded_dim
from stage.kernels.gpu.jit import INFINITY, PAGE, LaunchContext, cdiv, helper, kernel


class LatentTile(NamedTuple):
    heads: int
    tokens: int  # in 16 bits, and half as many in 32
    warps: int
    stages: int


_TILES = LatentTile(16, 32, warps=8, stages=2), LatentTile(16, 32, warps=8, stages=1)
_HOPPER_TILES = LatentTile(32, 64, warps=8, stages=2), LatentTile(16, 64, warps=4, stages=2)
_MIN_TOKENS = 16


class LayerRows(NamedTuple):
    """The rows of a pass, in one of its layers."""

    row_info: Tensor
    layer_pages: Tensor  # the pool, from this layer of its first page on
    page_tables: Tensor
    cos_sin_cache: Tensor

    @classmethod
    def of(cls, pool: KVPool, attn_metadata: Tensor, layer: int) -> "LayerRows":
        return cls(attn_metadata, pool.pages[0, 0, layer:], pool.page_tables, pool.cos_sin_cache)


class Queries(NamedTuple):
    plain: Tensor
    rotary: Tensor
    rotation: Rotation
    plain_row: int  # this and the rest are strides
    plain_head: int
    rotary_row: int
    rotary_head: int


def operation(shape: KVPool | ModelShape) -> str:
    return f"attention of {shape.heads} heads over latent KV of width {shape.head_dim}"


def candidates(context: LaunchContext) -> tuple[LatentTile, ...]:
    """The large tiles would overflow the shared memory of any other card, Blackwell too."""
    return _HOPPER_TILES if context.capability[0] == 9 else _TILES


def count_splits(context: LaunchContext, programs: int) -> int:
    """Return the parts into which each context is cut, so that these programs fill the GPU."""
    return max(1, min(metadata.MAX_PARTS, 2 * context.processors // programs))


def store_keys(pool: KVPool, rows: LayerRows, inputs: SharedKey, first: int) -> dict[str, object]:
    """Store the keys, and return the arguments of a kernel that multiplies them by the queries."""
    plain, rotary, key, (weight, bias, eps) = inputs
    (count, heads, dim), rope = plain.shape, rotary.shape[2]
    # A page's layers, a table's entries, a token's elements, and the key's first and its two parts.
    sizes = pool.layers, pool.page_tables.shape[2], pool.head_dim, first, dim, rope
    _store_key[(count,)](
        rows, key, key.stride(0), weight, bias, eps, sizes, len(weight), padded_dim(dim + rope)
    )
    strides = plain.stride(0), plain.stride(1), rotary.stride(0), rotary.stride(1)
    return {
        "layer_rows": rows,
        "queries": Queries(plain, rotary, Rotation(rows.cos_sin_cache), *strides),
        "SIZES": sizes,
        "HEADS": heads,
        "PADDED": padded_dim(dim),
        "PADDED_ROPE": padded_dim(rope),
    }


def attend(
    context: LaunchContext,
    pool: KVPool,
    rows: LayerRows,
    inputs: SharedKey,
    scale: float,
    chosen: Tensor | None,
) -> Tensor:
    count, heads, dim = inputs.plain.shape
    tile = context.chosen(operation(pool), candidates(context))
    out, blocks = inputs.key.new_empty(heads, count, dim), cdiv(heads, tile.heads)
    parts = lse = None
    if (splits := count_splits(context, count * blocks)) > 1:
        parts = out.new_empty(heads * count * splits, dim, dtype=torch.float32)
        lse = parts.new_empty(len(parts))
    _attend_latent[count * blocks, splits](
        out=out,
        parts=parts,
        lse=lse,
        chosen=chosen,
        **store_keys(pool, rows, inputs, first=0),
        TOP_K=None if chosen is None else chosen.shape[1],
        SCALE=LOG2_E.value * scale,
        BLOCK_HEADS=tile.heads,
        TOKENS=max(_MIN_TOKENS, tile.tokens * 2 // out.itemsize),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        _merge_latent[(heads * count,)](out, parts, lse, splits, dim, padded_dim(dim), num_warps=8)
    return out.transpose(0, 1)


@helper
def position_of(layer_rows: tl.tuple, row: tl.tensor) -> tl.tensor:
    return tl.load(layer_rows.row_info + row * ROW_FIELDS)


@helper
def _stored(
    layer_rows: tl.tuple, row: tl.tensor, token: tl.tensor, mask: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Return where the keys of some tokens lie, in the sequence of a row."""
    info = layer_rows.row_info + row * ROW_FIELDS
    table = layer_rows.page_tables + tl.load(info + 2).to(tl.int64) * SIZES[1]
    block = tl.load(table + token // PAGE, mask, 0).to(tl.int64) * SIZES[0] + tl.load(info + 1)
    return layer_rows.layer_pages + (block * PAGE + token % PAGE) * SIZES[2] + SIZES[3]


@kernel
def _store_key(
    layer_rows: tl.tuple,
    keys: tl.tensor,
    row_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    SIZES: tl.constexpr,
    NORMED: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    DIM: tl.constexpr = SIZES[4]
    HALF: tl.constexpr = SIZES[5] // 2
    row, element = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    position, mask = position_of(layer_rows, row), element < DIM + 2 * HALF
    is_rotary, within = mask & (element >= DIM), tl.maximum(element - DIM, 0)
    partner = tl.where(is_rotary, DIM + (within + HALF) % (2 * HALF), element)
    own = tl.load(keys + row * row_stride + element, mask, 0).to(tl.float32)
    other = tl.load(keys + row * row_stride + partner, mask, 0).to(tl.float32)
    if bias is not None:  # a layer norm, which covers the whole key
        mean = tl.sum(own, axis=0) / NORMED
        own, other = own - mean, other - mean
    scale = tl.rsqrt(tl.sum(tl.where(element < NORMED, own * own, 0), axis=0) / NORMED + eps)
    own = _normalised(own, element, scale, weight, bias, NORMED)
    other = _normalised(other, partner, scale, weight, bias, NORMED)
    cos_sin = layer_rows.cos_sin_cache + position.to(tl.int64) * (2 * HALF) + within % HALF
    cos, sin = tl.load(cos_sin, is_rotary, 1), tl.load(cos_sin + HALF, is_rotary, 0)
    rotated = own * cos + other * tl.where(within < HALF, -sin, sin)
    tl.store(_stored(layer_rows, row, position, True, SIZES) + element, rotated, mask)


@helper
def _normalised(
    x: tl.tensor,
    element: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    NORMED: tl.constexpr,
) -> tl.tensor:
    x = tl.where(element < NORMED, x * scale * tl.load(weight + element, element < NORMED, 0), x)
    if bias is not None:
        x += tl.load(bias + element, element < NORMED, 0)
    return x


@helper
def load_queries(
    queries: tl.tuple,
    row: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    SIZES: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
) -> tl.tuple:
    """Return the plain and the rotated part of some heads' queries, with a column for each."""
    own, element = head[:, None].to(tl.int64), tl.arange(0, PADDED)[None, :]
    source = queries.plain + row * queries.plain_row + own * queries.plain_head
    plain = tl.load(source + element, (own < HEADS) & (element < SIZES[4]), 0)
    source = queries.rotary + row * queries.rotary_row + own * queries.rotary_head
    element = tl.arange(0, PADDED_ROPE)[None, :]
    mask = (own < HEADS) & (element < SIZES[5])
    rotary = load_rotated(source, element, mask, 0, 0, position, queries.rotation, SIZES[5])
    return tl.trans(plain), tl.trans(rotary)


@helper
def multiply_keys(
    layer_rows: tl.tuple,
    row: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    queries: tl.tuple,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Return the product of each token's key with each query, and the plain parts of the keys."""
    plain_queries, rotary_queries = queries
    keys, mask = _stored(layer_rows, row, token, is_token, SIZES)[:, None], is_token[:, None]
    element = tl.arange(0, plain_queries.shape[0])[None, :]
    plain = tl.load(keys + element, mask & (element < SIZES[4]), 0)
    element = tl.arange(0, rotary_queries.shape[0])[None, :]
    rotary = tl.load(keys + SIZES[4] + element, mask & (element < SIZES[5]), 0)
    products = tl.dot(rotary, rotary_queries, input_precision="ieee")
    return tl.dot(plain, plain_queries, products, input_precision="ieee"), plain


@helper
def split_range(length: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """Return the share of a context that is this program's, by its place on the grid's axis 1."""
    size = tl.cdiv(length, tl.num_programs(1) * TOKENS) * TOKENS
    return tl.program_id(1) * size, tl.minimum(length, (tl.program_id(1) + 1) * size)


@kernel
def _attend_latent(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    chosen: tl.tensor,
    layer_rows: tl.tuple,
    queries: tl.tuple,
    SIZES: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    TOP_K: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The heads are the products' columns, so that even a few of them fill a tensor core."""
    BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    head = tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    position = position_of(layer_rows, row)
    own = load_queries(queries, row, position, head, SIZES, HEADS, PADDED, PADDED_ROPE)
    length = position + 1
    if chosen is not None:
        length = tl.minimum(length, TOP_K)
    maximum = tl.full((BLOCK_HEADS,), NO_SCORE, tl.float32)
    total = tl.full((BLOCK_HEADS,), 0, tl.float32)
    acc = tl.full((PADDED, BLOCK_HEADS), 0, tl.float32)
    begin, end = split_range(length, TOKENS)
    for first in range(begin, end, TOKENS):
        token = first + tl.arange(0, TOKENS)
        is_token = token < end
        if chosen is not None:
            token = tl.load(chosen + row * TOP_K + token, is_token, 0)
        scores, values = multiply_keys(layer_rows, row, token, is_token, own, SIZES)
        scores = tl.where(is_token[:, None], scores * SCALE, -INFINITY)
        before, maximum = maximum, tl.maximum(maximum, tl.max(scores, axis=0))
        weights, rescale = tl.exp2(scores - maximum[None, :]), tl.exp2(before - maximum)
        total = total * rescale + tl.sum(weights, axis=0)
        acc *= rescale[None, :]
        acc = tl.dot(tl.trans(values), weights.to(values.dtype), acc, input_precision="ieee")

    total = tl.where(total == 0, 1, total)  # a split with no tokens keeps NO_SCORE as its maximum
    index, element = head * (tl.num_programs(0) // BLOCKS) + row, tl.arange(0, PADDED)[:, None]
    target = out
    if parts is not None:
        target, index = parts, index * tl.num_programs(1) + tl.program_id(1)
        tl.store(lse + index, maximum + tl.log2(total), head < HEADS)
    mask = (head < HEADS)[None, :] & (element < SIZES[4])
    tl.store(target + index[None, :] * SIZES[4] + element, acc / total[None, :], mask)


@kernel
def _merge_latent(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    num_parts: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    merge_head(out + index * DIM, parts, lse, index * num_parts, 1, num_parts, DIM, PADDED)
