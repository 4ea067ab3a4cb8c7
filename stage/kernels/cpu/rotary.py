"""RoPE, fused with writing keys and values to their pages."""

from typing import Any

import numpy as np
from numba import prange

from stage.api import PAGE_TOKENS
from stage.kernels.cpu.layout import steps_per_row
from stage.kernels.cpu.primitives.jit import Array, Handle, helper, kernel, scalar
from stage.kernels.cpu.primitives.simd import narrow, unpack, widen
from stage.kernels.cpu.rowwise import normalise


@kernel
def rotate_and_store(
    qkv_handle: Handle,
    layer: int,
    rope_table: int,
    norm_weights: Any,
    eps: float,
    queries: Array,
    keys: Array,
    values: Array,
    cos_sin_cache: Array,
    slot_mapping: Array,
) -> None:
    """Rotate q into `queries`, stacked by KV head, and write v and the rotated k to their pages.

    `slot_mapping` holds each row's position, page and first KV layer.
    """
    qkv = unpack(qkv_handle)
    kv_heads, stacked, head_dim = queries.shape
    group = stacked // len(qkv)
    heads = qkv.reshape(len(qkv), -1, head_dim)
    for task in prange(len(qkv)):
        row, steps = np.intp(task), steps_per_row(keys)
        position, page, plane = slot_mapping[row, 0], slot_mapping[row, 1], slot_mapping[row, 2]
        token, cos_sin = position % PAGE_TOKENS, cos_sin_cache[rope_table, position]
        rotated = np.empty(head_dim, qkv.dtype)
        _normalise_heads(heads[row], kv_heads, norm_weights, eps)
        for head in range(kv_heads):
            for member in range(group):
                _rotate(
                    queries[head, row * group + member], heads[row, head * group + member], cos_sin
                )
            key = heads[row, kv_heads * group + head]
            value = heads[row, kv_heads * (group + 1) + head]
            _rotate(rotated, key, cos_sin)
            key_block = keys[page, plane + layer, head]
            value_block = values[page, plane + layer, head]
            for i in range(head_dim // steps):
                for step in range(steps):
                    key_block[i, token, step] = rotated[i * steps + step]
            for i in range(head_dim):
                value_block[token // steps, i, token % steps] = value[i]


@helper
def _normalise_heads(heads: Array, kv_heads: int, weights: Any, eps: float) -> None:
    """Normalise one row's heads of q and k in place, if the model has such norms."""
    if weights is not None:
        for head in range(len(heads) - kv_heads):
            is_key = head >= len(heads) - 2 * kv_heads
            normalise(heads[head], heads[head], weights[int(is_key)], eps)


@scalar
def _rotate(out: Array, x: Array, cos_sin: Any) -> None:
    half = len(x) // 2
    for i in range(half):
        u, v, cos, sin = widen(x[i]), widen(x[half + i]), cos_sin[0, i], cos_sin[1, i]
        out[i], out[half + i] = narrow(u * cos - v * sin, out), narrow(v * cos + u * sin, out)
