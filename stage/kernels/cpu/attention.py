"""Attention that reads pages in place, for prompts and for decoding alike.

The queries that share a KV head are stacked, row by row and then head by head, and cut into
tiles. A tile multiplies each page of keys, then each page of values, so every load serves all
of its queries.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from stage.api import PAGE_TOKENS
from stage.kernels.base import KVPool, Ragged
from stage.kernels.cpu.jit import Array, array, helper, kernel, threaded_kernel
from stage.kernels.cpu.simd import LANES, ROWS, corner, multiply, narrow, widen
from stage.kernels.cpu.softmax import exponentiate, peak

assert PAGE_TOKENS == LANES

Spans = tuple[Array, Array, Array, Array]  # the fields of `Ragged`


class PagedAttention:
    def __init__(self, pool: KVPool, ragged: Ragged, heads: int) -> None:
        self._keys, self._values = array(pool.keys), array(pool.values)
        self._rotation = array(pool.rotation)
        bounds = array(ragged.bounds)
        self._spans = bounds, array(ragged.starts), array(ragged.planes), array(ragged.tables)

        kv_heads, _, head_dim = self._values.shape[2:]
        group, rows = heads // kv_heads, int(bounds[-1])
        self._queries = np.empty((kv_heads, rows * group, head_dim), float32)
        self._out_shape = rows, heads * head_dim
        self._tiles = np.array(
            [
                (span, first, min(ROWS, stop - first))
                for span, (start, stop) in enumerate(pairwise((bounds * group).tolist()))
                for first in range(start, stop, ROWS)
            ]
        )

    def __call__(self, qkv: Tensor, layer: int) -> Tensor:
        out = torch.empty(self._out_shape, dtype=qkv.dtype)
        operands = self._queries, self._keys, self._values, self._spans, layer
        _rotate_and_store(array(qkv), self._rotation, *operands)
        _attend(array(out), self._tiles, *operands)
        return out


@kernel
def _rotate_and_store(
    qkv: Array,
    rotation: Array,
    queries: Array,
    keys: Array,
    values: Array,
    spans: Spans,
    layer: int,
) -> None:
    """Write rotated, scaled queries to `queries`, and rotated keys and values to their pages."""
    bounds, starts, planes, tables = spans
    kv_heads, stacked, head_dim = queries.shape
    group = stacked // len(qkv)
    heads = qkv.reshape(len(qkv), -1, head_dim)
    scale, key = float32(head_dim**-0.5), np.empty(head_dim, float32)
    for span in range(len(starts)):
        kv_layer = planes[span] + layer
        for row in range(bounds[span], bounds[span + 1]):
            position = starts[span] + row - bounds[span]
            page, token = tables[span, position // PAGE_TOKENS], position % PAGE_TOKENS
            for head in range(kv_heads):
                for member in range(group):
                    query = queries[head, row * group + member]
                    _rotate(query, heads[row, head * group + member], rotation[position], scale)
                _rotate(key, heads[row, kv_heads * group + head], rotation[position], float32(1))
                value = heads[row, kv_heads * (group + 1) + head]
                for i in range(head_dim):
                    keys[page, kv_layer, head, i, token] = narrow(key[i], keys)
                    values[page, kv_layer, head, token, i] = value[i]


@helper
def _rotate(out: Array, x: Array, rotation: Array, scale: float32) -> None:
    half = len(x) // 2
    for i in range(half):
        u, v = widen(x[i]) * scale, widen(x[half + i]) * scale
        cos, sin = rotation[0, i], rotation[1, i]
        out[i] = u * cos - v * sin
        out[half + i] = v * cos + u * sin


@threaded_kernel
def _attend(
    out: Array, tiles: Array, queries: Array, keys: Array, values: Array, spans: Spans, layer: int
) -> None:
    bounds, starts, planes, tables = spans
    kv_heads, stacked, head_dim = queries.shape
    group = stacked // len(out)
    for task in prange(kv_heads * len(tiles)):
        head, tile = divmod(np.intp(task), len(tiles))
        span, first, count = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        shift = starts[span] - bounds[span] + 1  # row r sees r + shift tokens
        shortest, longest = first // group + shift, (first + count - 1) // group + shift
        pages = tables[span, : -(-longest // PAGE_TOKENS)]
        kv_layer = planes[span] + layer

        weights = _scores(queries[head, first : first + count], keys, pages, kv_layer, head)
        totals = np.empty(count, float32)
        for q in range(count):
            visible = weights[q, : (first + q) // group + shift]
            totals[q] = exponentiate(visible, peak(visible))
        mixed = _mix(weights, shortest, values, pages, kv_layer, head)

        for q in range(count):
            row, member = divmod(first + q, group)
            # Only some queries see these. A weight of 0 would not hide a NaN from the others.
            for at in range(shortest, row + shift):
                page, token, weight = pages[at // PAGE_TOKENS], at % PAGE_TOKENS, weights[q, at]
                for i in range(head_dim):
                    mixed[q, i] += weight * widen(values[page, kv_layer, head, token, i])
            result = out[row, (head * group + member) * head_dim :]
            for i in range(head_dim):
                result[i] = narrow(mixed[q, i] / totals[q], out)


@helper
def _scores(queries: Array, keys: Array, pages: Array, layer: int, head: Any) -> Array:
    """queries @ keys. Columns past the last token hold whatever the page did, and go unused."""
    count, head_dim = queries.shape
    scores = np.empty((count, len(pages) * PAGE_TOKENS), float32)
    for i in range(len(pages)):
        page = corner(keys, (pages[i], layer, head, 0, 0))
        upcoming = corner(keys, (pages[min(i + 1, len(pages) - 1)], layer, head, 0, 0))
        tile = corner(scores, (0, i * PAGE_TOKENS))
        multiply(tile, corner(queries, (0, 0)), page, upcoming, count, head_dim, False)
    return scores


@helper
def _mix(weights: Array, tokens: int, values: Array, pages: Array, layer: int, head: Any) -> Array:
    """weights[:, :tokens] @ values.

    If 16 does not divide head_dim, the last load runs on into the page's keys, which follow its
    values. Those columns go unused.
    """
    count, head_dim = len(weights), values.shape[-1]
    mixed = np.empty((count, -(-head_dim // LANES) * LANES), float32)
    for i in range(-(-tokens // PAGE_TOKENS)):
        shares = corner(weights, (0, i * PAGE_TOKENS))
        filled = min(PAGE_TOKENS, tokens - i * PAGE_TOKENS)
        for column in range(0, head_dim, LANES):
            page = corner(values, (pages[i], layer, head, 0, column))
            upcoming = corner(values, (pages[min(i + 1, len(pages) - 1)], layer, head, 0, column))
            multiply(corner(mixed, (0, column)), shares, page, upcoming, count, filled, i > 0)
    return mixed
