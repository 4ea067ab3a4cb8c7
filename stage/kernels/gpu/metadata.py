"""Dividing a pass's attention into tasks, on the host.

A graph fixes every launch and its arguments. So the kernels run a fixed number of programs, which
find their tasks in the attention metadata, one array of int32:

    header  where the narrow splits, the wide splits and the merges begin, and where the merges end
    rows    (position, first KV layer, page table), padding included
    tables  each sequence's pages
    splits  (first row, rows, first token, end of the tokens, first part or -1)
    merges  (row, first part, distance between its parts, parts)

Rows are cut into tiles, narrow for decoding and wide for prompts. A *split* is a tile with a range
of its context, usually all of it. If the tiles are too few to fill the GPU, long contexts get
several splits, as in split-KV attention. Each then writes a partial result, a *part*, to be merged.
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
from stage.kernels.gpu.jit import cdiv, next_power_of_2

HEADER_FIELDS, ROW_FIELDS, SPLIT_FIELDS, MERGE_FIELDS = 4, 3, 5, 4
MAX_PARTS = 32  # for one row
NARROW_ROWS = 16  # longer spans get wide tiles

_MIN_DOT_SIZE = 16
_KEY_BYTES, _QUERY_BYTES = 2**14, 2**15  # a program's shared memory for one block of each


@dataclass(frozen=True)
class Tiling:
    queries: int  # a tile's rows times the heads that share a KV head, padded
    rows: int
    tokens: int  # context tokens read at a time
    min_split_tokens: int  # the fewest context tokens that are worth a task
    target_splits: int  # this many splits, times the KV heads, fill the GPU
    slack: int  # a context of up to this many even shares is not cut, since merging has a cost
    warps: int

    @property
    def max_parts(self) -> int:
        """Return a bound on the number of parts.

        Only a context longer than an even share is cut, so rounding up at most doubles its splits.
        """
        return 2 * self.target_splits * self.rows


class _Tile(NamedTuple):
    length: int  # the number of context tokens that the tile reads
    begin: int
    row: int
    rows: int


def padded_dim(head_dim: int) -> int:
    return max(_MIN_DOT_SIZE, next_power_of_2(head_dim))


def tilings(pool: KVPool, processors: int) -> tuple[Tiling, Tiling]:
    """Return the narrow tiling, which is memory-bound, and the wide one, which is compute-bound."""
    # A smaller head would allow so many tokens and queries that the scores overflow the registers.
    head_bytes = max(128, padded_dim(pool.head_dim)) * pool.pages.itemsize
    return _tilings(pool.heads // pool.kv_heads, pool.kv_heads, head_bytes, processors)


@cache
def _tilings(group: int, kv_heads: int, head_bytes: int, processors: int) -> tuple[Tiling, Tiling]:
    tokens = max(_MIN_DOT_SIZE, _KEY_BYTES // head_bytes)
    narrow = max(_MIN_DOT_SIZE, next_power_of_2(group))
    wide = max(narrow, _QUERY_BYTES // head_bytes)
    narrow_splits, wide_splits = cdiv(8 * processors, kv_heads), cdiv(2 * processors, kv_heads)
    return (
        Tiling(narrow, narrow // group, tokens, 128, narrow_splits, slack=1, warps=4),
        Tiling(wide, wide // group, tokens, 512, wide_splits, slack=2, warps=8),
    )


def build(
    pool: KVPool, spans: Sequence[AttentionSpan], rows: int, processors: int
) -> NDArray[np.int32]:
    tiling = tilings(pool, processors)
    first_table = HEADER_FIELDS + rows * ROW_FIELDS
    tables, table_of = array("i", [pool.scratch_page]), dict[int, int]()
    longest = {id(span.page_table): span.stop for span in spans}  # a sequence's spans ascend
    row_info: list[int] = []
    tiles: tuple[list[_Tile], list[_Tile]] = [], []
    row = 0
    for start, stop, plane, pages in spans:
        if (table := table_of.get(id(pages))) is None:
            table = table_of[id(pages)] = first_table + len(tables)
            tables.fromlist(pages[: pages_for(longest[id(pages)])])
        for position in range(start, stop):
            row_info += position, plane, table
        is_wide = stop - start > NARROW_ROWS
        for first in range(start, stop, tiling[is_wide].rows):
            begin, end = max(0, first + 1 - pool.window), min(stop, first + tiling[is_wide].rows)
            tiles[is_wide].append(_Tile(end - begin, begin, row, end - first))
            row += end - first
    row_info += (0, 0, first_table) * (rows - row)

    merges: list[int] = []
    narrow = _splits(tiles[0], tiling[0], 0, merges)
    wide = _splits(tiles[1], tiling[1], tiling[0].max_parts, merges)
    header = np.cumsum([first_table + len(tables), len(narrow), len(wide), len(merges)])
    sections = header, row_info, tables, narrow, wide, merges
    return np.concatenate([np.asarray(section, np.int32) for section in sections])


def _splits(tiles: list[_Tile], tiling: Tiling, part: int, merges: list[int]) -> list[int]:
    """Return the tiles' splits, longest first, so that the programs finish together.

    Parts are numbered from `part`, and the rows that have parts are appended to `merges`.
    """
    total = sum(tile.length for tile in tiles)
    even_share = max(tiling.min_split_tokens, cdiv(total, tiling.target_splits))
    splits = []
    for length, begin, row, rows in tiles:
        if length <= even_share * tiling.slack:
            splits.append((row, rows, begin, begin + length, -1))
            continue
        count = min(MAX_PARTS, cdiv(length, even_share))
        size = cdiv(length, count * tiling.tokens) * tiling.tokens
        firsts = range(begin, begin + length, size)
        for offset in range(rows):
            merges += row + offset, part + offset, rows, len(firsts)
        for first in firsts:
            splits.append((row, rows, first, min(begin + length, first + size), part))
            part += rows
    return list(chain.from_iterable(sorted(splits, key=lambda split: split[2] - split[3])))
