"""Dividing a pass's attention into tasks, on the host.

A graph fixes every launch and its arguments. So the kernels run a fixed number of programs, which
find their tasks in the attention metadata, one array of int32:

    headers where the narrow splits, the wide splits and the merges begin, and where the merges end
    rows    (position, first KV layer, slot), padding included
    splits  (first row, rows, first token, end of the tokens, index, the tile's first part, splits)
    merges  (row, first part, distance between its parts, parts)

Layers with different windows read different tokens, so each window has a header, splits and merges.
Rows are cut into tiles, narrow for decoding and wide for prompts. A *split* is a tile with a range
of its context, usually all of it. If the tiles are too few to fill the GPU, long contexts get
several splits, as in split-KV attention. Each then writes a partial result, a *part*, to be merged.
A decode pass has only narrow splits, and lists no merges: a tile's last split to end does its own.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stage.kernels.base import AttentionSpans, KVPool, ModelShape
from stage.kernels.gpu.jit import LaunchContext, cdiv, next_power_of_2
from stage.kernels.quantization import FP8

_MAX_WINDOWS, _WINDOW_FIELDS = 2, 4
HEADER_FIELDS, ROW_FIELDS, SPLIT_FIELDS, MERGE_FIELDS = _MAX_WINDOWS * _WINDOW_FIELDS, 3, 7, 4
MAX_PARTS = 32  # for one row
NARROW_ROWS = 16  # longer spans get wide tiles

_MIN_DOT_SIZE = 16

Integers = NDArray[np.integer]


class AttentionTile(NamedTuple):
    key_bytes: int  # a program's shared memory for one block of keys
    query_bytes: int  # likewise for its queries, or 0 for as few as a row needs
    warps: int
    stages: int


NARROW_TILES = (  # these are bound by memory
    AttentionTile(2**14, 0, warps=4, stages=3),
    AttentionTile(2**13, 0, warps=4, stages=3),
    AttentionTile(2**14, 0, warps=8, stages=2),
)
WIDE_TILES = (  # and these by arithmetic
    AttentionTile(2**14, 2**15, warps=8, stages=3),
    AttentionTile(2**14, 2**14, warps=4, stages=2),
)


@dataclass(frozen=True)
class Tiling:
    tile: AttentionTile
    queries: int  # a tile's rows times the heads that share a KV head, padded
    rows: int
    tokens: int  # context tokens read at a time
    min_split_tokens: int  # the fewest context tokens that are worth a task
    target_splits: int  # this many splits, times the KV heads, fill the GPU
    slack: int  # a context of up to this many even shares is not cut, since merging has a cost

    @property
    def max_parts(self) -> int:
        """Return a bound on the number of parts.

        Only a context longer than an even share is cut, so rounding up at most doubles its splits.
        """
        return 2 * self.target_splits * self.rows


def padded_dim(head_dim: int) -> int:
    return max(_MIN_DOT_SIZE, next_power_of_2(head_dim))


def kv_heads_description(shape: KVPool | ModelShape) -> str:
    if isinstance(shape, KVPool):
        eight_bits = shape.pages.dtype if shape.is_quantized else None
    else:
        eight_bits = shape.kv_dtype
    kind = {None: "", torch.int8: " in int8", FP8: " in FP8"}[eight_bits]
    return f"{shape.kv_heads} KV heads of size {shape.head_dim}{kind}"


def operation(shape: KVPool | ModelShape, is_decode: bool) -> str:
    heads = f"{shape.heads} heads over {kv_heads_description(shape)}"
    return f"{'decode' if is_decode else 'prompt'} attention of {heads}"


def candidates(is_decode: bool) -> tuple[AttentionTile, ...]:
    return NARROW_TILES if is_decode else WIDE_TILES


def tilings(
    pool: KVPool, context: LaunchContext, dtype: torch.dtype, is_decode: bool
) -> list[Tiling]:
    """Return a pass's narrow tiling and, unless it only decodes, its wide one.

    `dtype` is that of the activations, to which 8-bit KV is widened.
    """
    kinds = [True] if is_decode else [True, False]  # narrow tiles are those tuned for decoding
    tiles = [context.chosen(operation(pool, kind), candidates(kind)) for kind in kinds]
    # A smaller head would allow so many tokens and queries that the scores overflow the registers.
    head_bytes = max(128, padded_dim(pool.head_dim)) * dtype.itemsize
    shape = pool.heads // pool.kv_heads, pool.kv_heads, head_bytes, context.processors
    return [_tiling(tile, *shape) for tile in tiles]


@cache
def _tiling(
    tile: AttentionTile, group: int, kv_heads: int, head_bytes: int, processors: int
) -> Tiling:
    tokens = max(_MIN_DOT_SIZE, tile.key_bytes // head_bytes)
    queries = max(_MIN_DOT_SIZE, next_power_of_2(group), tile.query_bytes // head_bytes)
    min_tokens, programs, slack = (512, 2, 2) if tile.query_bytes else (128, 8, 1)
    splits = cdiv(programs * processors, kv_heads)
    return Tiling(tile, queries, queries // group, tokens, min_tokens, splits, slack)


def header(pool: KVPool, window: int) -> int:
    """Return where the attention metadata has the header of this window."""
    return pool.windows.index(window) * _WINDOW_FIELDS


def build(
    pool: KVPool,
    spans: AttentionSpans,
    rows: int,
    context: LaunchContext,
    dtype: torch.dtype,
    is_decode: bool,
) -> NDArray[np.int32]:
    tiling, lengths = tilings(pool, context, dtype, is_decode), spans[:, 1] - spans[:, 0]
    span, offset = _enumerate(lengths)
    row_info = np.zeros((rows, ROW_FIELDS), np.int32)
    row_info[: len(span), 0], row_info[: len(span), 1:] = spans[span, 0] + offset, spans[span, 2:]
    row_info[len(span) :, 2] = pool.scratch_slot

    def tasks(window: int) -> tuple[Integers, Integers, Integers]:
        if is_decode:
            narrow = _splits(span, lengths, spans[:, 0], window, tiling[0], 0)
            return narrow, narrow[:0], narrow[:0]
        by_width, is_wide = [], lengths[span] > NARROW_ROWS
        for each, is_its, part in zip(
            tiling, (~is_wide, is_wide), (0, tiling[0].max_parts), strict=True
        ):
            row = np.flatnonzero(is_its & (offset % each.rows == 0))
            heights = np.minimum(each.rows, lengths[span[row]] - offset[row])
            by_width.append(_splits(row, heights, row_info[row, 0], window, each, part))
        return by_width[0], by_width[1], _merges(np.concatenate(by_width))

    sections = row_info, *(section for window in pool.windows for section in tasks(window))
    ends = list(accumulate((each.size for each in sections), initial=HEADER_FIELDS))[1:]
    headers = np.zeros((_MAX_WINDOWS, _WINDOW_FIELDS), np.int32)
    for index in range(len(pool.windows)):
        headers[index] = ends[3 * index : 3 * index + _WINDOW_FIELDS]
    return np.concatenate([headers, *sections], axis=None, dtype=np.int32)


def _splits(
    row: Integers, rows: Integers, position: Integers, window: int, tiling: Tiling, part: int
) -> Integers:
    """Split tiles, given by their first row, their height and their first position.

    The longest splits come first, so that the programs end together. Parts start from `part`.
    """
    begin, end = np.maximum(0, position + 1 - window), position + rows
    length = end - begin
    even_share = max(tiling.min_split_tokens, cdiv(int(length.sum()), tiling.target_splits))
    wanted = np.minimum(MAX_PARTS, cdiv(length, even_share))
    wanted[length <= even_share * tiling.slack] = 1
    size = cdiv(length, wanted * tiling.tokens) * tiling.tokens
    count = cdiv(length, size)
    parts = count * rows * (count > 1)
    tiles = np.array([row, rows, begin, end, size, part + parts.cumsum() - parts, count])

    tile, index = _enumerate(count)
    row, rows, begin, end, size, first_part, count = tiles[:, tile]
    begin = begin + index * size
    end = np.minimum(end, begin + size)
    splits = np.array([row, rows, begin, end, index, first_part, count]).T
    return splits[np.argsort(begin - end, kind="stable")]


def _merges(splits: Integers) -> Integers:
    """List each row of the tiles that have several splits."""
    row, rows, _, _, _, first_part, count = splits[splits[:, 4] == 1].T
    tile, offset = _enumerate(rows)
    return np.array([row[tile] + offset, first_part[tile] + offset, rows[tile], count[tile]]).T


def _enumerate(counts: Integers) -> tuple[Integers, Integers]:
    """For groups of these sizes, return each member's group and its index within that."""
    group = np.arange(len(counts)).repeat(counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]
