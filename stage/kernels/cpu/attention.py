"""Attention that reads pages in place, for prompts and for decoding alike.

A task is one block of rows for one KV head. Its queries are stacked, row by row and then head by
head, and cut into tiles, so that every load serves several. The softmax is computed online over
*chunks* of 64 tokens, each of which is prefetched while the one before it is multiplied. Chunks
start at fixed positions, so a row's result does not depend on its block.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32, intp
from numpy.typing import NDArray
from torch import Tensor

from stage.api import PAGE_TOKENS
from stage.kernels.base import AttentionSpans, AttentionSpec
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.layout import BLOCK_ROWS, KEYS, PLANE, POSITION, SLOT, VALUES, Pages
from stage.kernels.cpu.primitives import simd, vector
from stage.kernels.cpu.primitives.jit import Array, Handle, array, entry, handle, helper, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.pool import claim_tasks, pool_size
from stage.kernels.cpu.primitives.products import LANES
from stage.kernels.cpu.primitives.simd import address, aligned, location, pointer, unpack
from stage.kernels.cpu.primitives.softmax import exp, exp_for
from stage.kernels.cpu.primitives.tile import COLUMNS, ROWS, VECTORS, multiply
from stage.kernels.cpu.primitives.vector import encode, keep, load, store
from stage.kernels.cpu.rotary import write_kv

assert PAGE_TOKENS == LANES

_CHUNK = vector.WIDE
_CHUNK_PAGES = _CHUNK // PAGE_TOKENS
_ROWS_PER_THREAD = 6  # with fewer, streams alone would not keep the threads evenly busy
_NO_SCORE = float32(-1e30)  # finite, since a chunk may be fully masked and inf - inf is NaN
_SLACK = float32(4)  # by which a score may exceed the maximum before the sums are rescaled


class PagedAttention(NamedTuple):
    pages: Pages
    metadata: Tensor

    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        pages, rows = self.pages, qkv.shape[0]
        out = torch.empty(rows, pages.heads * pages.head_dim, dtype=qkv.dtype)
        norm = (array(spec.qk_norm.weights), spec.qk_norm.eps) if spec.qk_norm else (None, 0.0)
        shared = handle(qkv), self.metadata.numpy(), layer, pages
        launch(write_kv, rows, *shared, (spec.rope_table, *norm))
        tasks = rows * pages.elements.shape[2]
        launch(_attend, tasks, *shared, handle(out), spec.window, spec.scale)
        return out


@entry
def build_metadata(spans: AttentionSpans, rows: int, group: int) -> NDArray[np.int32]:
    """Describe each row, as `layout` says, for `group` query heads on each KV head."""
    metadata, row, most = np.empty((rows, 4), np.int32), 0, _rows_per_block(group)
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        for position in range(start, stop):
            metadata[row, POSITION], metadata[row, PLANE] = position, spans[span, 2]
            count = 0 if (position - start) % most else min(most, stop - position)
            metadata[row, SLOT], metadata[row, BLOCK_ROWS] = spans[span, 3], count
            row += 1
    return metadata


@inline
def _rows_per_block(group: int) -> int:
    """A block fills whole tiles, and its queries and sums stay in the first cache."""
    return ROWS * max(1, 4 // group)


class _Block(NamedTuple):
    metadata: Array
    layer: int
    window: int
    row: int  # its first
    head: int  # its first KV head
    heads: int  # more than one only if it has a single row


class _Scratch(NamedTuple):
    """A thread's buffers. The first five have a row for each query of a block."""

    queries: Array
    query_scales: Array
    rows: Array  # within the block
    maxima: Array
    sums: Array  # of values, followed by a total of the weights for each place in a chunk
    scores: Array  # this and the next two have a row for each query of a tile
    weights: Array
    weight_scales: Array
    scales: Array  # of a chunk's values, and of its keys
    last_pair: Array
    # The offsets that `multiply` takes. Those of pages and values are for two chunks in turn.
    key_rows: Array
    pages: Array
    value_rows: Array
    value_columns: Array


@helper
def _allocate(pages: Pages) -> _Scratch:
    head_dim, group = pages.head_dim, pages.heads // pages.elements.shape[2]
    queries, width = (
        max(_rows_per_block(group) * group, pages.heads),
        -(-head_dim // COLUMNS) * COLUMNS,
    )
    vector_bytes = LANES * pages.steps * pages.elements.itemsize
    key_rows, value_columns = (
        np.empty(head_dim // pages.steps, intp),
        np.empty(width // LANES, intp),
    )
    for row in range(len(key_rows)):
        key_rows[row] = pages.elements.strides[3] + row * vector_bytes
    # Columns past head_dim go unused. The last load may run on into the keys, which follow.
    for column in range(len(value_columns)):
        value_columns[column] = min(column, (head_dim - 1) // LANES) * vector_bytes
    rows = np.empty(queries, intp)
    for query in range(queries):
        rows[query] = query // group
    return _Scratch(
        aligned(queries, width, pages.left.dtype),
        aligned(queries, 1, float32),
        rows,
        np.empty(queries, float32),
        aligned(queries, width + _CHUNK, float32),
        aligned(ROWS, _CHUNK, float32),
        aligned(ROWS, _CHUNK, pages.left.dtype),
        aligned(ROWS, 1, float32),
        aligned(2, _CHUNK, float32),
        aligned(1, width, np.int32),
        key_rows,
        aligned(2, _CHUNK_PAGES, intp),
        aligned(2, _CHUNK, intp),
        value_columns,
    )


@kernel
def _attend(
    thread: Thread,
    qkv_handle: Handle,
    metadata: Array,
    layer: int,
    pages: Pages,
    out_handle: Handle,
    window: int,
    scale: float,
) -> None:
    qkv, out, own = unpack(qkv_handle), unpack(out_handle), _allocate(pages)
    rows, kv_heads, threads = len(qkv), pages.elements.shape[2], pool_size(thread)
    # A page's heads lie end to end, and memory is read faster in one long run than in several.
    has_streams_only = metadata[:, BLOCK_ROWS].min() == 1
    heads = kv_heads if has_streams_only and rows > _ROWS_PER_THREAD * (threads - 1) else 1
    for task in claim_tasks(thread):
        row, head = divmod(task, kv_heads) if has_streams_only else (task % rows, task // rows)
        if metadata[row, BLOCK_ROWS] and head % heads == 0:
            following = row, head + heads
            if head + heads == kv_heads or not has_streams_only:
                following = (
                    (row + metadata[row, BLOCK_ROWS]) % rows,
                    0 if has_streams_only else head,
                )
            block = _Block(metadata, layer, window, row, head, heads)
            _load_queries(own, pages, block, qkv)
            _attend_block(own, pages, block, following, out, float32(scale))
            _store_outputs(own, pages, block, out)


@inline
def _heads_of(own: _Scratch, pages: Pages, block: _Block, query: int) -> tuple[int, int]:
    """Return the row and the first column of a query's head, in q and in the output."""
    group, row = pages.heads // pages.elements.shape[2], own.rows[query] if block.heads == 1 else 0
    return block.row + row, ((block.head - row) * group + query) * pages.head_dim


@inline
def _count_queries(pages: Pages, block: _Block) -> int:
    """Count the block's queries for one KV head."""
    return intp(block.metadata[block.row, BLOCK_ROWS] * (pages.heads // pages.elements.shape[2]))


@inline
def _load_queries(own: _Scratch, pages: Pages, block: _Block, qkv: Array) -> None:
    for query in range(block.heads * _count_queries(pages, block)):
        source = address(qkv, _heads_of(own, pages, block, query))
        own.query_scales[query, 0], _ = encode(
            address(own.queries, (query,)), source, 0, pages.head_dim, False
        )
        own.maxima[query] = _NO_SCORE
        for column in range(own.sums.shape[1]):
            own.sums[query, column] = 0


@inline
def _store_outputs(own: _Scratch, pages: Pages, block: _Block, out: Array) -> None:
    for query in range(block.heads * _count_queries(pages, block)):
        target, sums = (
            address(out, _heads_of(own, pages, block, query)),
            address(own.sums, (query,)),
        )
        inverse = float32(1) / vector.total(load(_totals(own, query), 0, _CHUNK, _CHUNK))
        for at in range(0, pages.head_dim, LANES):
            store(target, at, pages.head_dim, load(sums, at, pages.head_dim, LANES) * inverse)


@inline
def _attend_block(
    own: _Scratch, pages: Pages, block: _Block, following: tuple[int, int], out: Array, scale: Any
) -> None:
    """Go through the chunks. The last prefetches for the row and the head that are `following`."""
    metadata, queries, side = block.metadata, _count_queries(pages, block), 0
    position = intp(metadata[block.row, POSITION])
    begin, end = _first_chunk(block, block.row), position + metadata[block.row, BLOCK_ROWS]
    _locate(own, side, pages, block, (block.row, block.head), begin)
    for first in range(begin, end, _CHUNK):
        for head in range(block.heads):
            upcoming, start = (block.row, block.head + head + 1), first
            if head + 1 == block.heads:
                upcoming, start = (block.row, block.head), first + _CHUNK
            if start >= end:
                upcoming, start = following, _first_chunk(block, following[0])
            _locate(own, 1 - side, pages, block, upcoming, start)
            _prepare_chunk(own, side, pages, pages.scales, end - first)
            for query in range(0, queries, ROWS):
                count, visible = min(ROWS, queries - query), position + 1 - first
                tile = head * queries, query, count, visible, block.window
                _attend_tile(own, side, pages, out, tile, scale)
            side = 1 - side


@inline
def _first_chunk(block: _Block, row: int) -> int:
    return intp(max(0, block.metadata[row, POSITION] + 1 - block.window) // _CHUNK * _CHUNK)


@inline
def _locate(
    own: _Scratch, side: int, pages: Pages, block: _Block, reader: tuple[int, int], first: int
) -> None:
    """Find the pages of a chunk for a row and a head. Past its last page, that one is repeated."""
    (row, head), metadata, strides = reader, block.metadata, pages.elements.strides
    last = (metadata[row, POSITION] + max(0, metadata[row, BLOCK_ROWS] - 1)) // PAGE_TOKENS
    in_page = (metadata[row, PLANE] + block.layer) * strides[1] + head * strides[2]
    rows, row_bytes = PAGE_TOKENS >> (pages.steps - 1), pages.head_dim * pages.steps * strides[4]
    for index in range(_CHUNK_PAGES):
        page = pages.tables[metadata[row, SLOT], min(first // PAGE_TOKENS + index, last)]
        own.pages[side, index] = offset = page * strides[0] + in_page
        value_rows = address(own.value_rows, (side, index * rows))
        for value_row in range(PAGE_TOKENS):  # any that are too many are overwritten, or unused
            value_rows[value_row] = offset + value_row * row_bytes


@inline
def _prepare_chunk(own: _Scratch, side: int, pages: Pages, scales: Any, tokens: int) -> None:
    """Gather a chunk's scales, and hide the stale contents that follow its first `tokens`."""
    if simd.is_bfloat16(pages.elements) and tokens < _CHUNK and tokens % 2:
        base, copy = location(address(pages.elements, (0,))), address(own.last_pair, (0,))
        pairs = pointer(base + own.value_rows[side, tokens // 2], np.int32(0))
        for i in range(pages.head_dim):
            copy[i] = pairs[i] & 0xFFFF
        own.value_rows[side, tokens // 2] = location(copy) - base
    if scales is not None:
        for half in (VALUES, KEYS):
            base, gathered = (
                location(address(scales, (0, 0, 0, half))),
                address(own.scales, (half,)),
            )
            for index in range(_CHUNK_PAGES):
                simd.prefetch(pointer(base + own.pages[1 - side, index], float32(0)))
                stored = load(pointer(base + own.pages[side, index], float32(0)), 0, LANES, LANES)
                written = keep(stored, 0, tokens - index * LANES, float32(0))
                store(gathered, index * LANES, (index + 1) * LANES, written)


@inline
def _attend_tile(own: _Scratch, side: int, pages: Pages, out: Array, tile: Any, scale: Any) -> None:
    """Add a chunk to a tile's sums. The block's first row sees its first `visible` tokens."""
    of_head, in_head, count, visible, window = tile
    first = of_head + in_head
    tokens = min(_CHUNK, visible + own.rows[in_head + count - 1])
    if tokens <= 0:
        return
    base, key_rows = address(pages.elements, (0,)), address(own.key_rows, (0,))
    left, factors = _rows(own.queries, first), (_rows(own.query_scales, first), None, None)
    for page in range(0, -(-tokens // PAGE_TOKENS), VECTORS):
        scores = address(own.scores, (0, page * PAGE_TOKENS)), own.scores.strides[0]
        keys = base, key_rows, address(own.pages, (side, page))
        upcoming = base, key_rows, address(own.pages, (1 - side, page))
        multiply(scores, left, keys, upcoming, (count, len(own.key_rows)), factors, False)

    for row in range(count):
        stop = visible + own.rows[in_head + row]
        _weigh(own, out, pages.scales, first + row, row, stop - window, stop, scale)
    for row in range(count):
        weights, source = address(own.weights, (row,)), address(own.scores, (row,))
        own.weight_scales[row, 0], _ = encode(weights, source, 0, _CHUNK, False)

    left, factors = _rows(own.weights, 0), (_rows(own.weight_scales, 0), None, None)
    size = count, (tokens + pages.steps - 1) >> (pages.steps - 1)
    for column in range(0, len(own.value_columns), VECTORS):
        sums = address(own.sums, (first, column * LANES)), own.sums.strides[0]
        columns = address(own.value_columns, (column,))
        values = base, address(own.value_rows, (side,)), columns
        upcoming = base, address(own.value_rows, (1 - side,)), columns
        multiply(sums, left, values, upcoming, size, factors, True)


@inline
def _totals(own: _Scratch, query: int) -> Any:
    return address(own.sums, (query, own.sums.shape[1] - _CHUNK))


@inline
def _rows(matrix: Array, first: int) -> Any:
    return address(matrix, (first,)), matrix.strides[0]


@inline
def _weigh(
    own: _Scratch, out: Array, scales: Any, query: int, row: int, start: int, stop: int, scale: Any
) -> None:
    """Turn a query's scores into weights for the values. It sees the tokens `start` to `stop`."""
    buffer = address(own.scores, (row,))
    scores = load(buffer, 0, _CHUNK, _CHUNK) * scale
    if scales is not None:
        scores = scores * load(address(own.scales, (KEYS,)), 0, _CHUNK, _CHUNK)
    if start > 0 or stop < _CHUNK:
        scores = keep(scores, start, stop, float32(-np.inf))
    if vector.any_above(scores, own.maxima[query] + _SLACK):
        top, sums = vector.largest(scores), address(own.sums, (query,))
        correction, own.maxima[query] = exp(own.maxima[query] - top), top
        for at in range(0, own.sums.shape[1], LANES):
            store(sums, at, at + LANES, load(sums, at, at + LANES, LANES) * correction)
    weights, totals = exp_for(out, scores - own.maxima[query]), _totals(own, query)
    store(totals, 0, _CHUNK, load(totals, 0, _CHUNK, _CHUNK) + weights)
    if scales is not None:
        weights = weights * load(address(own.scales, (VALUES,)), 0, _CHUNK, _CHUNK)
    store(buffer, 0, _CHUNK, weights)
