"""Dividing a pass's attention into tasks, on the host.

A graph fixes every launch and its arguments. So the kernels run a fixed number of programs, which
find their tasks in a *plan*, one array of int32:

    header  where the narrow pieces, the wide pieces and the merges begin, and where those end
    rows    (position, first KV layer, page table), padding included
    tables  each sequence's pages
    pieces  (first row, rows, first token, end of the tokens, first part or -1)
    merges  (row, first part, distance between its parts, parts)

Rows are cut into tiles, narrow for streams and wide for prompts. If those are too few to fill the
GPU, their contexts are cut into pieces too. Each then leaves a *part*, and parts are merged.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stage.cache.layout import pages_for
from stage.kernels.base import AttentionSpan, KVPool
from stage.kernels.gpu.jit import blocks, power_of_two

HEADER_FIELDS, ROW_FIELDS, PIECE_FIELDS, MERGE_FIELDS = 4, 3, 5, 4
MOST_PARTS = 32  # of one row
NARROW_ROWS = 16  # longer spans get wide tiles

_SMALLEST_DOT = 16
_KEY_BYTES, _QUERY_BYTES = 2**14, 2**15  # of a program's shared memory, for one block of each


@dataclass(frozen=True)
class Tiling:
    queries: int  # in a tile: its rows times the heads that share a KV head, padded
    rows: int
    tokens: int  # read at a time
    shortest: int  # piece that is worth a task
    wanted: int  # pieces, so that with all KV heads they fill the GPU
    slack: int  # fair pieces that a tile may hold and stay whole, since merging costs too
    warps: int

    @property
    def most_parts(self) -> int:
        """Only a tile longer than a piece is cut, so rounding up less than doubles their number."""
        return 2 * self.wanted * self.rows


class _Tile(NamedTuple):
    length: int  # of the context that it reads
    begin: int
    row: int
    rows: int


def padded_dim(head_dim: int) -> int:
    return max(_SMALLEST_DOT, power_of_two(head_dim))


def tilings(pool: KVPool, processors: int) -> tuple[Tiling, Tiling]:
    """The narrow one, which waits for memory, and the wide one, which waits for arithmetic."""
    # A shorter head would leave room for more tokens and queries than their scores have registers.
    head_bytes = max(128, padded_dim(pool.head_dim)) * pool.pages.itemsize
    return _tilings(pool.heads // pool.kv_heads, pool.kv_heads, head_bytes, processors)


@cache
def _tilings(group: int, kv_heads: int, head_bytes: int, processors: int) -> tuple[Tiling, Tiling]:
    tokens = max(_SMALLEST_DOT, _KEY_BYTES // head_bytes)
    narrow = max(_SMALLEST_DOT, power_of_two(group))
    wide = max(narrow, _QUERY_BYTES // head_bytes)
    return (
        Tiling(
            narrow, narrow // group, tokens, 128, blocks(8 * processors, kv_heads), slack=1, warps=4
        ),
        Tiling(
            wide, wide // group, tokens, 512, blocks(2 * processors, kv_heads), slack=2, warps=8
        ),
    )


def build(
    pool: KVPool, spans: Sequence[AttentionSpan], rows: int, processors: int
) -> NDArray[np.int32]:
    both = tilings(pool, processors)
    first_table = HEADER_FIELDS + rows * ROW_FIELDS
    tables, table_of = array("i", [pool.scratch_page]), dict[int, int]()
    longest = {id(span.page_table): span.stop for span in spans}  # a sequence's spans ascend
    described: list[int] = []
    tiles: tuple[list[_Tile], list[_Tile]] = [], []
    row = 0
    for start, stop, plane, pages in spans:
        if (table := table_of.get(id(pages))) is None:
            table = table_of[id(pages)] = first_table + len(tables)
            tables.fromlist(pages[: pages_for(longest[id(pages)])])
        for position in range(start, stop):
            described += position, plane, table
        is_wide = stop - start > NARROW_ROWS
        for first in range(start, stop, both[is_wide].rows):
            begin, end = max(0, first + 1 - pool.window), min(stop, first + both[is_wide].rows)
            tiles[is_wide].append(_Tile(end - begin, begin, row, end - first))
            row += end - first
    described += (0, 0, first_table) * (rows - row)

    merges: list[int] = []
    narrow = _pieces(tiles[0], both[0], 0, merges)
    wide = _pieces(tiles[1], both[1], both[0].most_parts, merges)
    header = np.cumsum([first_table + len(tables), len(narrow), len(wide), len(merges)])
    sections = header, described, tables, narrow, wide, merges
    return np.concatenate([np.asarray(section, np.int32) for section in sections])


def _pieces(tiles: list[_Tile], tiling: Tiling, part: int, merges: list[int]) -> list[int]:
    """Longest first, so that the programs end together. Parts are numbered from `part`."""
    fair = max(tiling.shortest, blocks(sum(tile.length for tile in tiles), tiling.wanted))
    pieces = []
    for length, begin, row, rows in tiles:
        if length <= fair * tiling.slack:
            pieces.append((row, rows, begin, begin + length, -1))
            continue
        count = min(MOST_PARTS, blocks(length, fair))
        size = blocks(length, count * tiling.tokens) * tiling.tokens
        firsts = range(begin, begin + length, size)
        for offset in range(rows):
            merges += row + offset, part + offset, rows, len(firsts)
        for first in firsts:
            pieces.append((row, rows, first, min(begin + length, first + size), part))
            part += rows
    return list(chain.from_iterable(sorted(pieces, key=lambda piece: piece[2] - piece[3])))
