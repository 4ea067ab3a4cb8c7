"""Attention on AMX, for prompts in bfloat16.

A task is one block for one KV head. Each chunk is gathered from its pages into dense panels, which
then serve all of the block's queries.
"""

from typing import Any

from numpy import float32

from stage.kernels.cpu.attention import blocks
from stage.kernels.cpu.attention.blocks import CHUNK, Block, Scratch, Tile, first_chunk, locate
from stage.kernels.cpu.attention.layout import BLOCK_ROWS, Pages
from stage.kernels.cpu.primitives import amx
from stage.kernels.cpu.primitives.jit import Array, Handle, Pointer, as_index, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.operands import COLUMNS, VECTORS, rows_from
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import address, location, unpack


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
    qkv, out, own = unpack(qkv_handle), unpack(out_handle), blocks.allocate(pages, amx.ROWS)
    own.queries[:] = 0
    # The first panel is the keys', and each of the others has `COLUMNS` of the values.
    width = own.queries.shape[1]
    panels = amx.zeroed(1 + width // COLUMNS, width * COLUMNS)
    for task in claim_tasks(thread):
        head, from_last = divmod(task, len(qkv))  # the longest come first
        block = Block(metadata, layer, window, len(qkv) - 1 - from_last, head, 1)
        if metadata[block.row, BLOCK_ROWS]:
            blocks.load_queries(own, pages, block, qkv, sinks)
            _attend_block(own, panels, pages, block, out, float32(scale))
            blocks.store_outputs(own, pages, block, out)


@inline
def _attend_block(
    own: Scratch, panels: Array, pages: Pages, block: Block, out: Array, scale: Any
) -> None:
    queries, reader, side = blocks.count_queries(pages, block), (block.row, block.head), 0
    begin, end = first_chunk(block, block.row), blocks.end_of_context(block, block.row)
    locate(own, side, pages, block, reader, begin)
    for first in range(begin, end, CHUNK):
        locate(own, 1 - side, pages, block, reader, first + CHUNK)
        blocks.prepare_chunk(own, side, pages, pages.scales, end - first)
        _gather(own, side, panels, pages, min(CHUNK, end - first))
        tile = blocks.tile_at(block, as_index(0), queries, first)
        _attend_chunk(own, panels, pages, out, tile, scale)
        side = 1 - side


@inline
def _gather(own: Scratch, side: int, panels: Array, pages: Pages, tokens: int) -> None:
    """Values past `tokens` stay those of an earlier chunk, which are finite and get no weight."""
    base, key_rows = address(pages.elements, (0,)), address(own.key_rows, (0,))
    keys = base, key_rows, address(own.pages, (side,))
    upcoming = base, key_rows, address(own.pages, (1 - side,))
    amx.widen(address(panels, (0,)), keys, upcoming, pages.head_dim // 2, (None, None))
    for panel in range(1, len(panels)):
        columns = address(own.value_columns, ((panel - 1) * VECTORS,))
        values = base, address(own.value_rows, (side,)), columns
        upcoming = base, address(own.value_rows, (1 - side,)), columns
        amx.widen(address(panels, (panel,)), values, upcoming, (tokens + 1) // 2, (None, None))


@inline
def _attend_chunk(
    own: Scratch, panels: Array, pages: Pages, out: Array, tile: Tile, scale: Any
) -> None:
    """All the block's queries go through each stage together, since an idle AMX is slow to wake."""
    steps = -(-pages.head_dim // amx.STEP)
    _multiply(own.scores, 0, own.queries, address(panels, (0,)), (tile.height, steps), False)
    blocks.weigh_tile(own, pages, out, tile, scale)
    size = tile.height, -(-blocks.count_tokens(own, tile) // amx.STEP)
    for panel in range(1, len(panels)):
        _multiply(
            own.sums, (panel - 1) * COLUMNS, own.weights, address(panels, (panel,)), size, True
        )


@inline
def _multiply(
    out: Array, column: int, left: Array, panel: Pointer, size: tuple[int, int], adds: bool
) -> None:
    rows, steps = size
    for row in range(0, rows, amx.ROWS):
        sums, part = (
            (address(out, (row, column)), out.strides[0]),
            (min(amx.ROWS, rows - row), steps),
        )
        amx.multiply(sums, rows_from(left, row), location(panel), amx.NOTHING, part, adds)
