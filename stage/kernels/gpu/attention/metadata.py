"""Dividing a pass's attention into tasks, on the host.

A graph fixes every launch and its arguments. So the kernels run a fixed number of programs, which
find their tasks in the attention metadata, one array of int32:

    headers where the narrow splits, the wide splits and the merges begin, and where the merges end
    rows    (position, first KV layer, slot, reach), padding included
    flash   for FlashAttention alone, a list each of first rows, lengths, first KV layers and slots
    splits  (first row, rows, first token, end of the tokens, index, the tile's first part, splits)
    merges  (row, first part, distance between its parts, parts)

Layers with different windows read different tokens, so each window has a header, splits and merges.
Rows are cut into tiles, narrow for decoding and wide for prompts. A *split* is a tile with a range
of its context, usually all of it. If the tiles are too few to fill the GPU, long contexts get
several splits, as in split-KV attention. Each then writes a partial result, a *part*, to be merged.
A decode pass has only narrow splits, and lists no merges: a tile's last split to end does its own.
"""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stage.api import PAGE_TOKENS
from stage.kernels.base import AttentionSpans, KVPool
from stage.kernels.gpu.attention.tiles import NARROW_ROWS, Plan, Tiling
from stage.kernels.gpu.jit import cdiv

_MAX_WINDOWS, _WINDOW_FIELDS, _SEQUENCE_FIELDS = 2, 4, 4
HEADER_FIELDS, ROW_FIELDS, SPLIT_FIELDS, MERGE_FIELDS = _MAX_WINDOWS * _WINDOW_FIELDS, 4, 7, 4
MAX_PARTS = 32  # for one row

Integers = NDArray[np.integer]


def header(pool: KVPool, window: int) -> int:
    """Return where the attention metadata has the header of this window."""
    return pool.windows.index(window) * _WINDOW_FIELDS


def sequences(attn_metadata: Tensor, rows: int) -> Tensor:
    """View the section that lists FlashAttention's sequences."""
    start, shape = HEADER_FIELDS + rows * ROW_FIELDS, _sequences_shape(rows)
    return attn_metadata[start : start + shape[0] * shape[1]].view(shape)


def describe_rows(pool: KVPool, spans: AttentionSpans, rows: int) -> NDArray[np.int32]:
    """Return the section of the rows, which is all that attention over latent KV needs."""
    span, offset = _enumerate(spans[:, 1] - spans[:, 0])
    return _rows(pool, spans, rows, span, offset)


def _rows(
    pool: KVPool, spans: AttentionSpans, rows: int, span: Integers, offset: Integers
) -> NDArray[np.int32]:
    row_info = np.zeros((rows, ROW_FIELDS), np.int32)
    row_info[: len(span), 0] = spans[span, 0] + offset
    row_info[: len(span), 1 : spans.shape[1] - 1] = spans[span, 2:]
    row_info[len(span) :, 2] = pool.scratch_slot
    return row_info


def build(pool: KVPool, spans: AttentionSpans, rows: int, plan: Plan) -> NDArray[np.int32]:
    lengths, narrow = spans[:, 1] - spans[:, 0], plan.tilings[0]
    span, offset = _enumerate(lengths)
    row_info = _rows(pool, spans, rows, span, offset)

    def splits(tiling: Tiling, is_its: NDArray[np.bool_], window: int, part: int) -> Integers:
        row = np.flatnonzero(is_its[span] & (offset % tiling.rows == 0))
        heights = np.minimum(tiling.rows, lengths[span[row]] - offset[row])
        return _splits(row, heights, row_info[row], window, tiling, part)

    def tasks(window: int) -> tuple[Integers, Integers, Integers]:
        if plan.is_decode:
            short = _splits(span, lengths, row_info[span], window, narrow, 0)
            return short, short[:0], short[:0]
        short = splits(narrow, lengths <= NARROW_ROWS, window, 0)
        long = short[:0]
        for wide in plan.tilings[1:]:
            long = splits(wide, lengths > NARROW_ROWS, window, narrow.max_parts)
        return short, long, _merges(np.concatenate([short, long]))

    fixed = [row_info, _sequences(spans, rows)] if plan.has_flash else [row_info]
    listed = [section for window in pool.windows for section in tasks(window)]
    start = HEADER_FIELDS + sum(each.size for each in fixed)
    ends = list(accumulate((each.size for each in listed), initial=start))
    headers = np.zeros((_MAX_WINDOWS, _WINDOW_FIELDS), np.int32)
    for index in range(len(pool.windows)):
        headers[index] = ends[3 * index : 3 * index + _WINDOW_FIELDS]
    return np.concatenate([headers, *fixed, *listed], axis=None, dtype=np.int32)


def _sequences_shape(rows: int) -> tuple[int, int]:
    """There is room for the most long spans, the gaps around them, and the end of the last."""
    return _SEQUENCE_FIELDS, 2 * (rows // (NARROW_ROWS + 1)) + 2


def _sequences(spans: AttentionSpans, rows: int) -> Integers:
    """List the long spans. The rows between them form sequences that attend to no token."""
    lengths, listed = spans[:, 1] - spans[:, 0], np.zeros(_sequences_shape(rows), np.int32)
    is_long = lengths > NARROW_ROWS
    ends, stop = lengths.cumsum()[is_long], 2 * is_long.sum() + 1
    listed[0, 1:stop:2], listed[0, 2:stop:2], listed[0, stop:] = ends - lengths[is_long], ends, rows
    listed[1:, 1:stop:2] = spans[is_long, 1:].T
    return listed


def _splits(
    row: Integers, rows: Integers, row_info: Integers, window: int, tiling: Tiling, part: int
) -> Integers:
    """Split tiles, given by their first row, their height and that row's description.

    The longest splits come first, so that the programs end together. Parts start from `part`.
    Each split begins with a page.
    """
    position, _, _, reach = row_info.T
    begin = np.maximum(0, position + 1 - window) & -PAGE_TOKENS
    end = np.maximum(position + rows, reach)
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
