"""Attention in vector registers, which reads pages in place.

A task is one block for one KV head. Each chunk is prefetched while the one before it is multiplied.
"""

from typing import Any

from numpy import float32

from stage.api import PAGE_TOKENS
from stage.kernels.cpu.attention import blocks
from stage.kernels.cpu.attention.blocks import (
    CHUNK,
    CHUNK_PAGES,
    Block,
    Scratch,
    Tile,
    first_chunk,
    locate,
)
from stage.kernels.cpu.attention.layout import BLOCK_ROWS, KEYS, VALUES, Pages
from stage.kernels.cpu.primitives.jit import Array, Handle, Pointer, as_index, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.operands import VECTORS, rows_from
from stage.kernels.cpu.primitives.pool import claim_tasks, pool_size
from stage.kernels.cpu.primitives.products import LANES
from stage.kernels.cpu.primitives.simd import address, is_int8, unpack
from stage.kernels.cpu.primitives.tile import ROWS, multiply

_ROWS_PER_THREAD = 6  # with fewer, streams alone would not keep the threads evenly busy


@kernel
def attend(
    thread: Thread,
    qkv_handle: Handle,
    metadata: Array,
    layer: int,
    pages: Pages,
    out_handle: Handle,
    window: int,
    scale: float,
    sinks: Array,
) -> None:
    qkv, out, own = unpack(qkv_handle), unpack(out_handle), blocks.allocate(pages, ROWS)
    rows, kv_heads, threads = len(qkv), pages.kv_heads, pool_size(thread)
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
            block = Block(metadata, layer, window, row, head, heads)
            blocks.load_queries(own, pages, block, qkv, sinks)
            _attend_block(own, pages, block, following, out, float32(scale))
            blocks.store_outputs(own, pages, block, out)


@inline
def _attend_block(
    own: Scratch, pages: Pages, block: Block, following: tuple[int, int], out: Array, scale: Any
) -> None:
    """Go through the chunks. The last prefetches for the row and the head that are `following`."""
    queries, side = blocks.count_queries(pages, block), as_index(0)
    begin, end = first_chunk(block, block.row), blocks.end_of_context(block, block.row)
    locate(own, side, pages, block, (block.row, block.head), begin)
    for first in range(begin, end, CHUNK):
        for head in range(block.heads):
            upcoming, start = (block.row, block.head + head + 1), first
            if head + 1 == block.heads:
                upcoming, start = (block.row, block.head), first + CHUNK
            if start >= end:
                upcoming, start = following, first_chunk(block, following[0])
            locate(own, 1 - side, pages, block, upcoming, start)
            blocks.prepare_chunk(own, side, pages, pages.scales, end - first)
            tile = blocks.tile_at(block, head * queries, queries, first)
            _attend_chunk(own, side, pages, out, tile, scale)
            side = 1 - side


@inline
def _attend_chunk(
    own: Scratch, side: int, pages: Pages, out: Array, tile: Tile, scale: Any
) -> None:
    """Add a chunk to the sums of a KV head's queries, which use each part while it is in cache.

    The next chunk's pages are prefetched side by side and from start to end, which memory serves
    fastest: the values during the first product, and the keys during the second.
    """
    tokens, shift = blocks.count_tokens(own, tile), pages.steps - 1
    base, key_rows = address(pages.elements, (0,)), address(own.key_rows, (0,))
    keys_to_values = address(pages.elements, (0, 0, 0, VALUES - KEYS))
    depth, vector_bytes = pages.head_dim >> shift, LANES * pages.steps * pages.elements.itemsize
    # Products of floats hide the lookup of each row, which lets prefetches go line by line.
    run = PAGE_TOKENS // 2 if is_int8(pages.elements) else 1
    for turn in range(0, len(own.upcoming_rows) if VECTORS == 1 else 0, CHUNK_PAGES * run):
        for page in range(CHUNK_PAGES):
            within = turn // CHUNK_PAGES * vector_bytes
            own.upcoming_rows[turn + page * run] = own.pages[1 - side, page] + within

    for page in range(0, -(-tokens // PAGE_TOKENS), VECTORS):
        keys = base, key_rows, address(own.pages, (side, page))
        upcoming = _upcoming(own, side, keys_to_values, page * depth // CHUNK_PAGES)
        for row in range(0, tile.height, ROWS):
            scores = address(own.scores, (row, page * PAGE_TOKENS)), own.scores.strides[0]
            size = min(ROWS, tile.height - row), depth, run, vector_bytes, vector_bytes
            factors = rows_from(own.query_scales, tile.first + row), None, None
            left = rows_from(own.queries, tile.first + row)
            multiply(scores, left, keys, upcoming, size, factors, False)

    blocks.weigh_tile(own, pages, out, tile, scale)
    depth, row_bytes = (tokens + shift) >> shift, pages.head_dim * vector_bytes // LANES
    for column in range(0, len(own.value_columns), VECTORS):
        values = base, address(own.value_rows, (side,)), address(own.value_columns, (column,))
        upcoming = _upcoming(own, side, base, column * PAGE_TOKENS >> shift)
        for row in range(0, tile.height, ROWS):
            sums = address(own.sums, (tile.first + row, column * LANES)), own.sums.strides[0]
            size = min(ROWS, tile.height - row), depth, run, row_bytes, vector_bytes
            factors = rows_from(own.weight_scales, row), None, None
            multiply(sums, rows_from(own.weights, row), values, upcoming, size, factors, True)


@inline
def _upcoming(own: Scratch, side: int, half: Pointer, first: int) -> Any:
    """Return one half of the next chunk's pages as an operand, from their row `first` on."""
    rows = address(own.key_rows, (first,))
    if VECTORS == 1:  # The pages take turns, since the operand has only one column.
        return half, address(own.upcoming_rows, (0,)), rows
    return half, rows, address(own.pages, (1 - side,))
