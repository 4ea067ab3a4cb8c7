"""Attention over latent KV, and the indexer that chooses its tokens.

A page holds each token's vector in one piece. All heads share it, so the heads take the lanes of a
product. Each chunk of tokens, chosen or not, is first gathered into a dense buffer.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import float32, int32, intp
from torch import Tensor

from stage.api import PAGE_TOKENS
from stage.kernels.base import SharedKey
from stage.kernels.cpu.attention.layout import PLANE, POSITION, SLOT, Pages
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.primitives import vector
from stage.kernels.cpu.primitives.jit import (
    Array,
    Handle,
    Pointer,
    as_index,
    handle,
    helper,
    inline,
    optional_array,
    strided_handle,
)
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.operands import COLUMNS, VECTORS, rows_from
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.products import LANES
from stage.kernels.cpu.primitives.simd import address, aligned, pointer, to_bits, unpack
from stage.kernels.cpu.primitives.softmax import LOG2_E, exp2, sortable
from stage.kernels.cpu.primitives.tile import ROWS, multiply
from stage.kernels.cpu.primitives.vector import at_least, copy, load, store
from stage.kernels.cpu.rowwise import normalise

_CHUNK = 16 * ROWS  # tokens
_HEADS = max(32, COLUMNS)  # of one task. Fewer would gather each chunk too often.
_SCORING_TASKS = 32  # among which few rows share out their contexts
_NO_SCORE = float32(-1e30)
_ALL_TOKENS = torch.zeros(1, 0, dtype=torch.int32)


class LayerRows(NamedTuple):
    """The rows of a pass, in one of its layers."""

    metadata: Array
    layer: int
    pages: Pages


class _Queries(NamedTuple):
    plain: Handle
    rotary: Handle
    heads: int
    dim: int  # of the plain part
    width: int  # of both parts
    first: int  # where their key lies in a token's vector


class _Scratch(NamedTuple):
    queries: Array  # [width, heads]
    keys: Array  # [tokens, width]
    scores: Array  # [tokens, heads]
    offsets: Array  # of a tile's vectors, in bytes


def attend(rows: LayerRows, inputs: SharedKey, scale: float, chosen: Tensor | None) -> Tensor:
    queries, (count, heads, dim) = _store_keys(rows, inputs, first=0), inputs.plain.shape
    out = torch.empty(heads * count, dim, dtype=inputs.key.dtype)
    tokens = handle(_ALL_TOKENS if chosen is None else chosen)
    launch(_attend, count * -(-heads // _HEADS), handle(out), rows, queries, tokens, scale)
    return out.view(heads, count, dim).transpose(0, 1)


def choose_tokens(rows: LayerRows, inputs: SharedKey, weights: Tensor, top_k: int) -> Tensor:
    queries = _store_keys(rows, inputs, first=rows.pages.head_dim - inputs.key.shape[1])
    count, parts = len(weights), max(1, _SCORING_TASKS // len(weights))
    scores = torch.empty(count, rows.pages.tables.shape[1] * PAGE_TOKENS, dtype=torch.int32)
    chosen = torch.empty(count, top_k, dtype=torch.int32)
    how = strided_handle(weights), top_k, parts
    launch(_score, count * parts, handle(scores), rows, queries, *how)
    launch(_select, count, handle(chosen), handle(scores), rows.metadata)
    return chosen


def _store_keys(rows: LayerRows, inputs: SharedKey, first: int) -> _Queries:
    """Store the keys, and return their queries as kernels take them."""
    plain, rotary, key, (weight, bias, eps) = inputs
    count, heads, dim = plain.shape
    queries = _Queries(
        strided_handle(plain), strided_handle(rotary), heads, dim, key.shape[1], first
    )
    norm = weight.numpy(), optional_array(bias), eps
    launch(_write, count, rows, queries, strided_handle(key), *norm)
    return queries


@kernel
def _write(
    thread: Thread,
    rows: LayerRows,
    queries: _Queries,
    keys: Handle,
    weight: Array,
    bias: Array,
    eps: float,
) -> None:
    buffer = np.empty(queries.width, float32)
    for row in claim_tasks(thread):
        key, mean = address(buffer, (0,)), float32(0)
        copy(key, _address(keys, row, 0), len(buffer))
        for i in range(len(bias)):
            mean += buffer[i]
        for i in range(len(bias)):
            buffer[i] -= mean / float32(len(bias))
        normalise(key, key, address(weight, (0,)), len(weight), eps)
        for i in range(len(bias)):
            buffer[i] += bias[i]
        _rotate(buffer, queries.dim, rows, row)
        position = as_index(rows.metadata[row, POSITION])
        copy(_stored(rows, row, position, queries.first), key, len(buffer))


@kernel
def _attend(
    thread: Thread,
    out_handle: Handle,
    rows: LayerRows,
    queries: _Queries,
    chosen_handle: Handle,
    scale: float,
) -> None:
    """A task is some heads of one row. Its softmax is computed online, in base 2."""
    out, chosen, own = unpack(out_handle), unpack(chosen_handle), _allocate(queries, _HEADS)
    sums, weights = aligned(_HEADS, _padded(queries.dim), float32), aligned(_HEADS, _CHUNK, float32)
    softmax, count = aligned(3, _HEADS, float32), len(rows.metadata)
    for task in claim_tasks(thread):
        row, first_head = task % count, task // count * _HEADS
        heads, length = min(_HEADS, queries.heads - first_head), rows.metadata[row, POSITION] + 1
        length = min(length, chosen.shape[1]) if chosen.shape[1] else length
        _load_queries(own.queries, queries, rows, row, first_head, float32(scale * LOG2_E))
        softmax[0], softmax[1] = _NO_SCORE, 0
        for start in range(0, length, _CHUNK):
            tokens = min(_CHUNK, length - start)
            for index in range(tokens):
                token = as_index(chosen[row, start + index]) if chosen.shape[1] else start + index
                copy(address(own.keys, (index,)), _stored(rows, row, token, 0), queries.width)
            _multiply_keys(own, tokens, heads)
            _weigh(weights, sums, softmax, own.scores, tokens, heads)
            _multiply(sums, weights, own.keys, (heads, tokens, queries.dim), own.offsets, start > 0)
        for head in range(heads):
            _rescale(sums, head, float32(1) / softmax[1, head])
            target = address(out, ((first_head + head) * count + row,))
            copy(target, address(sums, (head,)), queries.dim)


@inline
def _weigh(
    weights: Array, sums: Array, softmax: Array, scores: Array, tokens: int, heads: int
) -> None:
    """Turn scores into weights. `softmax` has each head's maximum, total and latest correction."""
    maxima, totals = address(softmax, (0,)), address(softmax, (1,))
    before = top = load(maxima, 0, _HEADS, _HEADS)
    for token in range(tokens):
        top = at_least(load(address(scores, (token,)), 0, _HEADS, _HEADS), top)
    correction = exp2(before - top)
    total = load(totals, 0, _HEADS, _HEADS) * correction
    for token in range(tokens):
        own = exp2(load(address(scores, (token,)), 0, _HEADS, _HEADS) - top)
        store(address(scores, (token,)), 0, _HEADS, own)
        total = total + own
    store(maxima, 0, _HEADS, top)
    store(totals, 0, _HEADS, total)
    store(address(softmax, (2,)), 0, _HEADS, correction)
    for head in range(heads):
        if softmax[2, head] != 1:
            _rescale(sums, head, softmax[2, head])
        for token in range(tokens):
            weights[head, token] = scores[token, head]


@kernel
def _score(
    thread: Thread,
    out_handle: Handle,
    rows: LayerRows,
    queries: _Queries,
    weights: Handle,
    top_k: int,
    parts: int,
) -> None:
    """A task is a part of one row's context. Scores are stored as integers of the same order."""
    out, heads = unpack(out_handle), queries.heads
    own = _allocate(queries, _padded(heads))
    for task in claim_tasks(thread):
        row, part = divmod(task, parts)
        length, factors = rows.metadata[row, POSITION] + 1, _address(weights, row, 0)
        if length <= top_k:
            continue
        _load_queries(own.queries, queries, rows, row, as_index(0), float32(1))
        end = length * (part + 1) // parts
        for start in range(length * part // parts, end, _CHUNK):
            tokens = min(_CHUNK, end - start)
            for index in range(tokens):
                key = _stored(rows, row, start + index, queries.first)
                copy(address(own.keys, (index,)), key, queries.width)
            _multiply_keys(own, tokens, heads)
            for index in range(tokens):
                scores, total = address(own.scores, (index,)), load(factors, 0, 0, LANES)
                for at in range(0, heads, LANES):
                    positive = at_least(load(scores, at, heads, LANES), float32(0))
                    total = total + positive * load(factors, at, heads, LANES)
                out[row, start + index] = sortable(to_bits(vector.total(total)))


@kernel
def _select(thread: Thread, chosen_handle: Handle, scores_handle: Handle, metadata: Array) -> None:
    chosen, scores = unpack(chosen_handle), unpack(scores_handle)
    for row in claim_tasks(thread):
        _select_row(chosen[row], scores[row][: metadata[row, POSITION] + 1])


@helper
def _select_row(chosen: Array, scores: Array) -> None:
    """Find the lowest score that is chosen, bit by bit, and list the tokens that reach it."""
    if len(scores) <= len(chosen):
        for index in range(len(chosen)):
            chosen[index] = index
        return
    cut = -(2**31)
    for bit in range(31, -1, -1):
        if _count_above(scores, int32(cut + (1 << bit) - 1)) >= len(chosen):
            cut += 1 << bit
    ties, listed = len(chosen) - _count_above(scores, int32(cut)), 0
    for token in range(len(scores)):
        ties -= scores[token] == cut
        if scores[token] > cut or (scores[token] == cut and ties >= 0):
            chosen[listed] = token
            listed += 1


@helper
def _count_above(scores: Array, bound: int32) -> int:
    count = 0
    for token in range(len(scores)):
        count += scores[token] > bound
    return count


@helper
def _allocate(queries: _Queries, heads: int) -> _Scratch:
    """The buffers start as zeros, since a product also runs over their padding."""
    own = _Scratch(
        aligned(queries.width, heads, float32),
        aligned(_CHUNK, _padded(queries.width), float32),
        aligned(_CHUNK, heads, float32),
        np.empty(VECTORS, intp),
    )
    own.queries[:], own.keys[:], own.scores[:] = 0, 0, 0
    for index in range(VECTORS):
        own.offsets[index] = index * LANES * own.keys.itemsize
    return own


@helper
def _load_queries(
    out: Array, queries: _Queries, rows: LayerRows, row: int, first_head: int, scale: float32
) -> None:
    """Fill each column of `out` with a head's query, rotated and scaled."""
    buffer, dim = np.empty(queries.width, float32), queries.dim
    for column in range(min(out.shape[1], queries.heads - first_head)):
        head = first_head + column
        copy(address(buffer, (0,)), _address(queries.plain, row, head), dim)
        copy(address(buffer, (dim,)), _address(queries.rotary, row, head), len(buffer) - dim)
        _rotate(buffer, dim, rows, row)
        for i in range(len(buffer)):
            out[i, column] = buffer[i] * scale


@inline
def _multiply_keys(own: _Scratch, tokens: int, heads: int) -> None:
    size = tokens, len(own.queries), heads
    _multiply(own.scores, own.keys, own.queries, size, own.offsets, bool(np.bool_(False)))


@helper
def _multiply(
    out: Array, left: Array, right: Array, size: tuple[int, int, int], offsets: Array, adds: bool
) -> None:
    """Set `out` to `left @ right`, or add that. `size` is (rows, depth, columns)."""
    (rows, depth, columns), table = size, address(offsets, (0,))
    for column in range(0, columns, COLUMNS):
        panel, factors = (
            (address(right, (0, column)), table, table),
            (rows_from(left, 0), None, None),
        )
        for row in range(0, rows, ROWS):
            sums = address(out, (row, column)), out.strides[0]
            extent = min(ROWS, rows - row), depth, depth, right.strides[0], 0
            multiply(sums, rows_from(left, row), panel, panel, extent, factors, adds)


@inline
def _stored(rows: LayerRows, row: int, token: int, first: int) -> Pointer:
    """Return the address of an element of a token's vector, in the sequence of a row."""
    metadata, layer, pages = rows
    page = as_index(pages.tables[metadata[row, SLOT], token // PAGE_TOKENS])
    element = token % PAGE_TOKENS * pages.head_dim + first
    return address(pages.elements, (page, metadata[row, PLANE] + layer, 0, 0, element))


@inline
def _address(strided: Handle, row: int, head: int) -> Pointer:
    start, row_bytes, head_bytes, element = strided
    return pointer(start + row * row_bytes + head * head_bytes, element)


@inline
def _rotate(buffer: Array, first: int, rows: LayerRows, row: int) -> None:
    """Rotate the elements from `first` on by a row's position."""
    half, table = (len(buffer) - first) // 2, rows.pages.cos_sin_cache
    cos_sin = address(table, (0, as_index(rows.metadata[row, POSITION])))
    for i in range(half):
        u, v, cos, sin = buffer[first + i], buffer[first + half + i], cos_sin[i], cos_sin[half + i]
        buffer[first + i], buffer[first + half + i] = u * cos - v * sin, v * cos + u * sin


@inline
def _rescale(sums: Array, head: int, factor: float32) -> None:
    for i in range(sums.shape[1]):
        sums[head, i] *= factor


@inline
def _padded(columns: int) -> int:
    return -(-columns // COLUMNS) * COLUMNS
