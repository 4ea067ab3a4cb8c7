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
from stage.kernels.cpu.attention.layout import BLOCK_ROWS, KEYS, POSITION, VALUES, Pages
from stage.kernels.cpu.primitives.jit import Array, Handle, as_index, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.operands import VECTORS, rows_from
from stage.kernels.cpu.primitives.pool import claim_tasks, pool_size
from stage.kernels.cpu.primitives.products import LANES
from stage.kernels.cpu.primitives.simd import address, unpack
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
            blocks.load_queries(own, pages, block, qkv)
            _attend_block(own, pages, block, following, out, float32(scale))
            blocks.store_outputs(own, pages, block, out)


@inline
def _attend_block(
    own: Scratch, pages: Pages, block: Block, following: tuple[int, int], out: Array, scale: Any
) -> None:
    """Go through the chunks. The last prefetches for the row and the head that are `following`."""
    metadata, queries, side = block.metadata, blocks.count_queries(pages, block), as_index(0)
    position = as_index(metadata[block.row, POSITION])
    begin, end = first_chunk(block, block.row), position + metadata[block.row, BLOCK_ROWS]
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
            for query in range(0, queries, ROWS):
                count, visible = min(ROWS, queries - query), position + 1 - first
                tile = Tile(head * queries + query, query, count, visible, block.window)
                _attend_tile(own, side, pages, out, tile, scale)
            side = 1 - side


@inline
def _attend_tile(own: Scratch, side: int, pages: Pages, out: Array, tile: Tile, scale: Any) -> None:
    """Add a chunk to a tile's sums.

    The next chunk's pages are prefetched side by side and from start to end, which memory serves
    fastest: the values during the first product, and the keys during the second.
    """
    tokens, shift = blocks.count_tokens(own, tile), pages.steps - 1
    if tokens <= 0:
        return
    base, key_rows = address(pages.elements, (0,)), address(own.key_rows, (0,))
    keys_to_values = address(pages.elements, (0, 0, 0, VALUES - KEYS))
    left, size = rows_from(own.queries, tile.first), (tile.height, pages.head_dim >> shift)
    factors = rows_from(own.query_scales, tile.first), None, None
    for page in range(0, -(-tokens // PAGE_TOKENS), VECTORS):
        scores = address(own.scores, (0, page * PAGE_TOKENS)), own.scores.strides[0]
        keys = base, key_rows, address(own.pages, (side, page))
        upcoming = keys_to_values, key_rows, address(own.pages, (1 - side, page))
        multiply(scores, left, keys, upcoming, size, factors, False)

    blocks.weigh_tile(own, pages, out, tile, scale)
    left, factors = rows_from(own.weights, 0), (rows_from(own.weight_scales, 0), None, None)
    for column in range(0, len(own.value_columns), VECTORS):
        sums = address(own.sums, (tile.first, column * LANES)), own.sums.strides[0]
        values = base, address(own.value_rows, (side,)), address(own.value_columns, (column,))
        turn, page = divmod(column, CHUNK_PAGES)
        rows = address(own.key_rows, (turn * CHUNK >> shift,))
        upcoming = base, rows, address(own.pages, (1 - side, page))
        multiply(
            sums, left, values, upcoming, (tile.height, (tokens + shift) >> shift), factors, True
        )
