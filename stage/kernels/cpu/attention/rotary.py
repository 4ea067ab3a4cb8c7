"""RoPE, and writing keys and values to their pages."""

from typing import Any

import numpy as np
from numpy import float32

from stage.api import PAGE_TOKENS
from stage.kernels.cpu.attention.layout import (
    BLOCK_ROWS,
    KEYS,
    PLANE,
    POSITION,
    SLOT,
    VALUES,
    Pages,
)
from stage.kernels.cpu.primitives.jit import Array, Handle, Pointer, as_index, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.products import LANES
from stage.kernels.cpu.primitives.simd import address, unpack
from stage.kernels.cpu.primitives.vector import encode, load, peak, store
from stage.kernels.cpu.rowwise import normalise

# The RoPE tables of q and of k, the weights and eps of their norm, and the scales of q.
Rotation = tuple[int, int, Any, float, Array]


@inline
def rotate(head: Pointer, pages: Pages, rotation: Rotation, is_key: int, position: int) -> None:
    """Normalise a head of q or k, if the model does, and rotate it, all in place."""
    query_table, key_table, weights, eps, _ = rotation
    half = pages.head_dim // 2
    _normalise_head(head, address(weights, (is_key,)), 2 * half, eps)
    cos_sin = address(pages.cos_sin_cache, (key_table if is_key else query_table, position))
    for at in range(0, half, LANES):
        u, v = load(head, at, half, LANES), load(head, half + at, 2 * half, LANES)
        cos, sin = load(cos_sin, at, half, LANES), load(cos_sin, half + at, 2 * half, LANES)
        store(head, at, half, u * cos - v * sin)
        store(head, half + at, 2 * half, v * cos + u * sin)


@inline
def _normalise_head(head: Pointer, weights: Any, head_dim: int, eps: float) -> None:
    if weights is not None:
        normalise(head, head, weights, head_dim, eps)


@inline
def _scale(queries: Pointer, scales: Array) -> None:
    width, factors = len(scales), address(scales, (0,))
    for at in range(0, width, LANES):
        store(queries, at, width, load(queries, at, width, LANES) * load(factors, at, width, LANES))


@kernel
def write_kv(
    thread: Thread,
    qkv_handle: Handle,
    metadata: Array,
    layer: int,
    pages: Pages,
    rotation: Rotation,
) -> None:
    """Rotate q and k in place, and write k and v to their pages. A task is one block of rows."""
    qkv, head_dim, kv_heads = unpack(qkv_handle), pages.head_dim, pages.kv_heads
    encoded, zeros = np.empty(head_dim, pages.elements.dtype), np.zeros(head_dim, float32)
    nans = np.full(head_dim, np.nan, float32)
    for first in claim_tasks(thread):
        for row in range(first, first + metadata[first, BLOCK_ROWS]):
            position, kv_layer = as_index(metadata[row, POSITION]), metadata[row, PLANE] + layer
            page = as_index(pages.tables[metadata[row, SLOT], position // PAGE_TOKENS])
            angles = row if pages.rotates_by_row else position
            for head in range(pages.heads + kv_heads):
                is_key = as_index(head >= pages.heads)
                rotate(address(qkv, (row, head * head_dim)), pages, rotation, is_key, angles)
            _scale(address(qkv, (row,)), rotation[4])
            for head in range(kv_heads):
                key = address(qkv, (row, (pages.heads + head) * head_dim))
                value = address(qkv, (row, (pages.heads + kv_heads + head) * head_dim))
                # A weight of 0 would not hide such a value from earlier rows, so its key is NaN.
                if not peak(value, 0, head_dim) < np.inf:
                    encode(key, address(nans, (0,)), 0, head_dim, True)
                    encode(value, address(zeros, (0,)), 0, head_dim, True)
                place = page, kv_layer, head, position % PAGE_TOKENS
                _store(pages, pages.scales, place, key, value, address(encoded, (0,)))


@inline
def _store(
    pages: Pages, scales: Any, place: Any, key: Pointer, value: Pointer, encoded: Pointer
) -> None:
    (page, layer, head, token), head_dim, shift = place, pages.head_dim, pages.steps - 1
    shard, head = divmod(head, pages.elements.shape[2])
    shard += page * pages.shards
    keys = address(pages.elements, (shard, layer, head, KEYS, token << shift))
    key_scale, _ = encode(encoded, key, 0, head_dim, True)
    for i in range(head_dim):
        keys[(i & ~shift) * PAGE_TOKENS + (i & shift)] = encoded[i]
    first = (token & ~shift) * head_dim + (token & shift)
    values = address(pages.elements, (shard, layer, head, VALUES, first))
    value_scale, _ = encode(encoded, value, 0, head_dim, True)
    for i in range(head_dim):
        values[i << shift] = encoded[i]
    if scales is not None:
        scales[shard, layer, head, KEYS, token] = key_scale
        scales[shard, layer, head, VALUES, token] = value_scale
