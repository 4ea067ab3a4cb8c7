"""Attention that reads pages in place, for prompts and for decoding alike.

The queries that share a KV head are stacked, row by row and then head by head, and cut into
tiles. A tile multiplies all the keys that it sees, then all the values, so every load serves all
of its queries.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from stage.api import PAGE_TOKENS
from stage.kernels.base import AttentionSpec, KVPool
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.layout import keys_in, steps_per_row, values_in
from stage.kernels.cpu.primitives import jit
from stage.kernels.cpu.primitives.jit import Array, Handle, array, handle
from stage.kernels.cpu.primitives.simd import address, aligned, narrow, unpack, widen
from stage.kernels.cpu.primitives.softmax import exponentiate
from stage.kernels.cpu.primitives.tasks import claim, divide
from stage.kernels.cpu.primitives.tile import COLUMNS, LANES, ROWS, VECTORS, left_type, multiply
from stage.kernels.cpu.rotary import rotate_and_store

assert PAGE_TOKENS == LANES

_PREFETCH_PAGES = 8  # pages between the one that is read and the one that is prefetched
_SOFTMAX_STEP = 64  # rows are padded to this, so that their loops end on a whole vector


class PagedAttention:
    def __init__(self, pool: KVPool, attn_metadata: Tensor) -> None:
        keys, values = array(keys_in(pool.pages)), array(values_in(pool.pages))
        spans, tables = array(attn_metadata), array(pool.page_tables)
        kv_heads, _, head_dim, _ = values.shape[2:]
        group = pool.heads // kv_heads
        slot_mapping, tiles = _cut(spans, tables, group)
        rows = len(slot_mapping)
        queries = torch.empty(kv_heads, rows * group, head_dim, dtype=left_type(pool.pages.dtype))
        operands = array(queries), keys, values
        self._store_args = *operands, array(pool.cos_sin_cache), slot_mapping
        self._attend_args = *operands, tiles, *_offsets(spans, tables, keys, values)
        self._out_shape = rows, pool.heads * head_dim

    def __call__(
        self,
        qkv: Tensor,
        layer: int,
        spec: AttentionSpec,
        run: Callable[..., None] | None = None,
    ) -> Tensor:
        out = torch.empty(*self._out_shape, dtype=qkv.dtype)
        norm = (array(spec.qk_norm.weights), spec.qk_norm.eps) if spec.qk_norm else (None, 0.0)
        launch(run or self.run, handle(out), handle(qkv), layer, spec, norm)
        return out

    def run(self, out: Handle, qkv: Handle, layer: int, spec: AttentionSpec, norm: Any) -> None:
        weights, eps = norm
        rotate_and_store(qkv, layer, spec.rope_table, weights, eps, *self._store_args)
        _attend(out, layer, spec.window, spec.scale, *self._attend_args)


@jit.serial_kernel
def _cut(spans: Array, tables: Array, group: int) -> tuple[Array, Array]:
    """Return each row's (position, page, plane) and each tile's (span, first query, count, shift).

    Row r of a tile's span has a context of r + shift tokens.
    """
    rows, end = 0, 0
    for span in range(len(spans)):
        rows += spans[span, 1] - spans[span, 0]
    slot_mapping = np.empty((rows, 3), np.intp)
    tiles, count = np.empty((rows * group // ROWS + len(spans), 4), np.intp), 0
    for span in range(len(spans)):
        begin, end = end, end + spans[span, 1] - spans[span, 0]
        shift = spans[span, 0] - begin + 1
        for row in range(begin, end):
            slot_mapping[row, 0], slot_mapping[row, 2] = row + shift - 1, spans[span, 2]
            slot_mapping[row, 1] = tables[spans[span, 3], slot_mapping[row, 0] // PAGE_TOKENS]
        for first in range(begin * group, end * group, ROWS):
            tiles[count, 0], tiles[count, 1] = span, first
            tiles[count, 2], tiles[count, 3] = min(ROWS, end * group - first), shift
            count += 1
    return slot_mapping, tiles[:count]


@jit.serial_kernel
def _offsets(
    spans: Array, tables: Array, keys: Array, values: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the row and column offsets of the keys, then of the values, as `multiply` takes them.

    For the prefetches, each span's offsets continue past its last page into what is read next: a
    head's values follow its keys, and then come the next head's keys.
    """
    stops, planes, slots, max_pages = spans[:, 1], spans[:, 2], spans[:, 3], 0
    for stop in stops:
        max_pages = max(max_pages, -(-stop // PAGE_TOKENS))
    page_bytes, layer_bytes, head_bytes, row_bytes, column_bytes, _ = values.strides
    rows, head_dim, to_values = values.shape[3], values.shape[4], -head_bytes // 2
    key_columns = np.empty((len(spans), max_pages + _PREFETCH_PAGES + VECTORS), np.intp)
    value_rows = np.empty((len(spans), key_columns.shape[1] * rows), np.intp)
    for span in range(len(spans)):
        pages = -(-stops[span] // PAGE_TOKENS)
        for i in range(pages + _PREFETCH_PAGES + VECTORS):
            page = tables[slots[span], i % pages] * page_bytes + planes[span] * layer_bytes
            key_columns[span, i] = page + (to_values if i >= pages else 0)
            page += head_bytes - to_values if i >= pages else 0
            for row in range(rows):
                value_rows[span, i * rows + row] = page + row * row_bytes
    key_rows = np.empty(keys.shape[3], np.intp)
    for row in range(len(key_rows)):
        key_rows[row] = row * keys.strides[3]
    # Columns past head_dim go unused. The last load may run on into the keys, which follow.
    value_columns = np.empty(-(-head_dim // COLUMNS) * VECTORS, np.intp)
    for vector in range(len(value_columns)):
        value_columns[vector] = min(vector, (head_dim - 1) // LANES) * LANES * column_bytes
    return key_rows, key_columns, value_rows, value_columns


@jit.kernel
def _attend(
    out_handle: Handle,
    layer: int,
    window: int,
    scale: float,
    queries: Array,
    keys: Array,
    values: Array,
    tiles: Array,
    key_rows: Array,
    key_columns: Array,
    value_rows: Array,
    value_columns: Array,
) -> None:
    out, runs = unpack(out_handle), divide(len(queries) * len(tiles))
    for thread in prange(len(runs)):
        stored = keys[0, layer], key_rows, key_columns, values[0, layer], value_rows, value_columns
        _attend_tiles(runs, thread, window, float32(scale), out, queries, tiles, *stored)


@jit.helper
def _attend_tiles(
    runs: Array,
    thread: int,
    window: int,
    scale: Any,
    out: Array,
    queries: Array,
    tiles: Array,
    keys: Array,
    key_rows: Array,
    key_columns: Array,
    values: Array,
    value_rows: Array,
    value_columns: Array,
) -> None:
    """Claim and compute tasks until none is left. A task is one tile of one KV head."""
    _, stacked, head_dim = queries.shape
    group = stacked // len(out)
    capacity = ROWS * _padded(key_columns.shape[1] * PAGE_TOKENS)
    score_buffer, weight_buffer = aligned(capacity, float32), aligned(capacity, queries.dtype)
    acc, totals = np.empty((ROWS, len(value_columns) * LANES), float32), np.empty(ROWS, float32)
    while True:
        task = claim(runs, thread)
        if task < 0:
            return
        head, tile = divmod(task, len(tiles))
        span, first, count, shift = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2], tiles[tile, 3]
        skipped = max(0, first // group + shift - window) // PAGE_TOKENS  # pages before the window
        pages, rows = key_columns[span, skipped:], value_rows[span, skipped * values.shape[1] :]
        shift -= skipped * PAGE_TOKENS
        shortest, longest = first // group + shift, (first + count - 1) // group + shift
        size = count * _padded(longest)
        scores = score_buffer[:size].reshape(count, -1)
        weights = weight_buffer[:size].reshape(count, -1)

        _score(scores, queries[head, first:], keys[head], key_rows, pages, longest)
        for q in range(count):
            visible = (first + q) // group + shift
            scores[q, : max(0, visible - window)] = -np.inf
            scores[q, visible:] = -np.inf
            totals[q] = exponentiate(weights[q], scores[q], scale)

        base = values[head]
        shared = shortest - shortest % steps_per_row(values)
        _weighted_sum(acc, weights, base, rows, value_columns, shared)
        for q in range(count):
            row, member = divmod(first + q, group)
            # The last tokens are added query by query, since a weight of 0 would not mask a NaN.
            for token in range(shared, row + shift):
                _add_token(acc[q], widen(weights[q, token]), base, rows, token)
            target, inverse = out[row, (head * group + member) * head_dim :], float32(1) / totals[q]
            for i in range(head_dim):
                target[i] = narrow(acc[q, i] * inverse, out)


@jit.scalar
def _padded(tokens: int) -> int:
    return -(-tokens // _SOFTMAX_STEP) * _SOFTMAX_STEP


@jit.helper
def _score(
    scores: Array, queries: Array, base: Array, rows: Array, pages: Array, tokens: int
) -> None:
    """Set scores = queries @ keys. Columns past the last token come from stale page contents."""
    left = address(queries, (0, 0)), queries.strides[0]
    keys = address(base, (0, 0, 0)), address(rows, (0,))
    for page in range(0, -(-tokens // PAGE_TOKENS), VECTORS):
        out = address(scores, (0, page * PAGE_TOKENS)), scores.strides[0]
        right, upcoming = address(pages, (page,)), address(pages, (page + _PREFETCH_PAGES,))
        multiply(out, left, (*keys, right), (*keys, upcoming), len(scores), len(rows))


@jit.helper
def _weighted_sum(
    acc: Array, weights: Array, base: Array, rows: Array, columns: Array, tokens: int
) -> None:
    """Set acc = weights[:, :tokens] @ values."""
    left, values = (address(weights, (0, 0)), weights.strides[0]), address(base, (0, 0, 0))
    for vector in range(0, len(columns), VECTORS):
        out = address(acc, (0, vector * LANES)), acc.strides[0]
        right = values, address(rows, (0,)), address(columns, (vector,))
        upcoming = values, address(rows, (_PREFETCH_PAGES * len(base),)), right[2]
        multiply(out, left, right, upcoming, len(weights), tokens // steps_per_row(base))


@jit.helper
def _add_token(acc: Array, weight: Any, base: Array, rows: Array, token: int) -> None:
    steps, values = steps_per_row(base), address(base, (0, 0, 0))
    first = rows[token // steps] // base.itemsize + token % steps
    for i in range(base.shape[1]):
        acc[i] += weight * widen(values[first + i * steps])
