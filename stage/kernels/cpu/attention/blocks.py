"""What both attention kernels do with a *block*: consecutive rows of one sequence.

A block's queries for a KV head are stacked, row by row and then head by head, and cut into tiles,
so that every load serves several. The softmax is computed online over *chunks* of 64 tokens.
Chunks start at fixed positions, so a row's result does not depend on its block.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, intp

from stage.api import PAGE_TOKENS
from stage.kernels.cpu.attention.layout import (
    BLOCK_ROWS,
    KEYS,
    PLANE,
    POSITION,
    REACH,
    SLOT,
    VALUES,
    Pages,
)
from stage.kernels.cpu.primitives import simd, vector
from stage.kernels.cpu.primitives.jit import Array, as_index, helper, inline
from stage.kernels.cpu.primitives.operands import COLUMNS, VECTORS
from stage.kernels.cpu.primitives.products import LANES
from stage.kernels.cpu.primitives.simd import address, aligned, location, pointer
from stage.kernels.cpu.primitives.softmax import LOG2_E, exp2, exp2_for
from stage.kernels.cpu.primitives.vector import encode, keep, load, store

assert PAGE_TOKENS == LANES

CHUNK = vector.WIDE
CHUNK_PAGES = CHUNK // PAGE_TOKENS
_PART = CHUNK if VECTORS > 1 else CHUNK // 2  # the exponentials that fit in registers
_NO_SCORE = float32(-1e30)  # finite, since a chunk may be fully masked and inf - inf is NaN
_SLACK = float32(6)  # by which a score may exceed the maximum before the sums are rescaled


class Block(NamedTuple):
    metadata: Array
    layer: int
    window: int
    row: int  # its first
    head: int  # its first KV head
    heads: int  # more than one only if it has a single row


class Tile(NamedTuple):
    """A block's queries for one KV head, as they meet a chunk."""

    first: int  # among all the block's queries
    height: int
    visible: int  # the chunk's tokens that the block's first row sees, by its position
    reach: int  # those that all its rows see besides
    window: int


class Scratch(NamedTuple):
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
    upcoming_rows: Array


@inline
def rows_per_block(tile_rows: int, group: int) -> int:
    """A block fills whole tiles, and its queries and sums stay in cache."""
    return tile_rows * max(1, 4 // group)


@helper
def allocate(pages: Pages, tile_rows: int) -> Scratch:
    head_dim, group = pages.head_dim, pages.heads // pages.kv_heads
    queries = max(rows_per_block(tile_rows, group) * group, pages.heads)
    width = -(-head_dim // COLUMNS) * COLUMNS
    vector_bytes = LANES * pages.steps * pages.elements.itemsize
    key_rows, value_columns = (
        np.empty(-(-head_dim // CHUNK) * CHUNK // pages.steps, intp),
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
    return Scratch(
        aligned(queries, width, pages.left.dtype),
        aligned(queries, 1, float32),
        rows,
        np.empty(queries, float32),
        aligned(queries, width + CHUNK, float32),
        aligned(queries, CHUNK, float32),
        aligned(queries, CHUNK, pages.left.dtype),
        aligned(queries, 1, float32),
        aligned(2, CHUNK, float32),
        aligned(1, width, np.int32),
        key_rows,
        aligned(2, CHUNK_PAGES, intp),
        aligned(2, CHUNK, intp),
        value_columns,
        np.empty(len(key_rows), intp),
    )


@inline
def _heads_of(own: Scratch, pages: Pages, block: Block, query: int) -> tuple[int, int]:
    """Return the row and the first column of a query's head, in q and in the output."""
    group, row = pages.heads // pages.kv_heads, own.rows[query] if block.heads == 1 else 0
    return block.row + row, ((block.head - row) * group + query) * pages.head_dim


@inline
def count_queries(pages: Pages, block: Block) -> int:
    """Count the block's queries for one KV head."""
    return as_index(block.metadata[block.row, BLOCK_ROWS] * (pages.heads // pages.kv_heads))


@inline
def load_queries(own: Scratch, pages: Pages, block: Block, qkv: Array, sinks: Array) -> None:
    """Load the queries, and start the softmax of each from its head's sink, if there are any."""
    for query in range(block.heads * count_queries(pages, block)):
        place = _heads_of(own, pages, block, query)
        source = address(qkv, place)
        own.query_scales[query, 0], _ = encode(
            address(own.queries, (query,)), source, 0, pages.head_dim, False
        )
        own.maxima[query] = _NO_SCORE
        for column in range(own.sums.shape[1]):
            own.sums[query, column] = 0
        if len(sinks):
            own.maxima[query] = sinks[place[1] // pages.head_dim] * LOG2_E
            _totals(own, query)[0] = 1


@inline
def store_outputs(own: Scratch, pages: Pages, block: Block, out: Array) -> None:
    for query in range(block.heads * count_queries(pages, block)):
        target, sums = (
            address(out, _heads_of(own, pages, block, query)),
            address(own.sums, (query,)),
        )
        inverse = float32(1) / vector.total(load(_totals(own, query), 0, CHUNK, CHUNK))
        for at in range(0, pages.head_dim, LANES):
            store(target, at, pages.head_dim, load(sums, at, pages.head_dim, LANES) * inverse)


@inline
def first_chunk(block: Block, row: int) -> int:
    return as_index(max(0, block.metadata[row, POSITION] + 1 - block.window) // CHUNK * CHUNK)


@inline
def end_of_context(block: Block, row: int) -> int:
    own = block.metadata[row, POSITION] + max(1, block.metadata[row, BLOCK_ROWS])
    return as_index(max(own, block.metadata[row, REACH]))


@inline
def tile_at(block: Block, first_query: int, height: int, first_token: int) -> Tile:
    visible, reach = block.metadata[block.row, POSITION] + 1, block.metadata[block.row, REACH]
    return Tile(first_query, height, visible - first_token, reach - first_token, block.window)


@inline
def locate(
    own: Scratch, side: int, pages: Pages, block: Block, reader: tuple[int, int], first: int
) -> None:
    """Find the pages of a chunk for a row and a head. Past its last page, that one is repeated."""
    (row, head), metadata, strides = reader, block.metadata, pages.elements.strides
    last = (end_of_context(block, row) - 1) // PAGE_TOKENS
    shard, head = divmod(head, pages.elements.shape[2])
    in_shard = (metadata[row, PLANE] + block.layer) * strides[1] + head * strides[2]
    rows, row_bytes = PAGE_TOKENS >> (pages.steps - 1), pages.head_dim * pages.steps * strides[4]
    for index in range(CHUNK_PAGES):
        page = pages.tables[metadata[row, SLOT], min(first // PAGE_TOKENS + index, last)]
        own.pages[side, index] = offset = (page * pages.shards + shard) * strides[0] + in_shard
        value_rows = address(own.value_rows, (side, index * rows))
        for value_row in range(PAGE_TOKENS):  # any that are too many are overwritten, or unused
            value_rows[value_row] = offset + value_row * row_bytes


@inline
def prepare_chunk(own: Scratch, side: int, pages: Pages, scales: Any, tokens: int) -> None:
    """Gather a chunk's scales, and hide the stale contents that follow its first `tokens`."""
    if simd.is_bfloat16(pages.elements) and tokens < CHUNK and tokens % 2:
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
            for index in range(CHUNK_PAGES):
                simd.prefetch(pointer(base + own.pages[1 - side, index], float32(0)))
                stored = load(pointer(base + own.pages[side, index], float32(0)), 0, LANES, LANES)
                written = keep(stored, 0, tokens - index * LANES, float32(0))
                store(gathered, index * LANES, (index + 1) * LANES, written)


@inline
def weigh_tile(own: Scratch, pages: Pages, out: Array, tile: Tile, scale: Any) -> None:
    """Turn a tile's scores into weights for the values. The softmax is computed in base 2."""
    scale = float32(scale * LOG2_E)
    for row in range(tile.height):
        stop = tile.visible + own.rows[row]
        start, stop = max(0, stop - tile.window), max(stop, tile.reach)
        _shift(own, pages.scales, tile.first + row, row, start, stop, scale)
    for part in range(tile.height * (CHUNK // _PART)):
        row, start = divmod(part * _PART, CHUNK)
        _weigh(own, out, pages.scales, tile.first + row, row, start)
    for row in range(tile.height):
        weights, source = address(own.weights, (row,)), address(own.scores, (row,))
        own.weight_scales[row, 0], _ = encode(weights, source, 0, CHUNK, False)


@inline
def count_tokens(own: Scratch, tile: Tile) -> int:
    """Count the chunk's tokens that the tile's last query sees."""
    return as_index(min(CHUNK, max(tile.visible + own.rows[tile.height - 1], tile.reach)))


@inline
def _totals(own: Scratch, query: int) -> Any:
    return address(own.sums, (query, own.sums.shape[1] - CHUNK))


@inline
def _shift(
    own: Scratch, scales: Any, query: int, row: int, start: int, stop: int, scale: Any
) -> None:
    """Scale a query's scores, and subtract their maximum. It sees the tokens `start` to `stop`."""
    buffer = address(own.scores, (row,))
    scores = load(buffer, 0, CHUNK, CHUNK) * scale
    if scales is not None:
        scores = scores * load(address(own.scales, (KEYS,)), 0, CHUNK, CHUNK)
    if start > 0 or stop < CHUNK:
        scores = keep(scores, start, stop, float32(-np.inf))
    if vector.any_above(scores, own.maxima[query] + _SLACK):
        top, sums = vector.largest(scores), address(own.sums, (query,))
        correction, own.maxima[query] = exp2(own.maxima[query] - top), top
        for at in range(0, own.sums.shape[1], LANES):
            store(sums, at, at + LANES, load(sums, at, at + LANES, LANES) * correction)
    store(buffer, 0, CHUNK, scores - own.maxima[query])


@inline
def _weigh(own: Scratch, out: Array, scales: Any, query: int, row: int, start: int) -> None:
    """Turn a part of a query's shifted scores into weights."""
    buffer, totals, stop = address(own.scores, (row,)), _totals(own, query), start + _PART
    weights = exp2_for(out, load(buffer, start, stop, _PART))
    store(totals, start, stop, load(totals, start, stop, _PART) + weights)
    if scales is not None:
        weights = weights * load(address(own.scales, (VALUES,)), start, stop, _PART)
    store(buffer, start, stop, weights)
