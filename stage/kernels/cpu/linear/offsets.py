"""The tables that make a panel a scattered operand, and that say how to prefetch the next one.

A block's tiles each prefetch a share of the next panel, so that memory is never idle.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from stage.kernels.cpu.linear.panels import PanelArrays
from stage.kernels.cpu.primitives import amx
from stage.kernels.cpu.primitives.jit import FEATURES, Array, inline
from stage.kernels.cpu.primitives.operands import VECTORS
from stage.kernels.cpu.primitives.simd import address, is_fp4, pointer

MAX_TILES = 16  # of a block, which stay in cache while the weights stream past

_STREAMS = amx.STREAMS if "amx-tile" in FEATURES else 1


class Offsets(NamedTuple):
    rows: Array
    columns: Array
    upcoming_rows: Array  # this and the next have a row for each number of tiles
    upcoming_columns: Array


@cache
def offsets_for(count: int, row_bytes: int) -> Offsets:
    rows, columns = np.arange(count), np.arange(VECTORS)
    tiles, stream_bytes = np.arange(1, MAX_TILES + 1)[:, None], count * row_bytes // _STREAMS
    if _STREAMS == 1:
        # A single tile is bound by memory, and then one prefetch for a whole row is faster.
        ahead = rows * row_bytes // tiles, columns * row_bytes // VECTORS // tiles * (tiles > 1)
    else:
        turn, stream = np.divmod(rows, _STREAMS // VECTORS)
        ahead = (
            stream * VECTORS * stream_bytes + turn * row_bytes // VECTORS // tiles,
            np.tile(columns * stream_bytes, (MAX_TILES, 1)),
        )
    return Offsets(rows * row_bytes, columns * row_bytes // VECTORS, *ahead)


@inline
def extent(weights: PanelArrays, rows: int, tiles: int) -> tuple[int, int, int, int, int]:
    """Return the size of a tile's product. It is a single run, unless prefetches take turns.

    In FP4 a run is a group, whose rows all lie within one turn.
    """
    depth, (panel_bytes, row_bytes, _) = weights.stretch_rows, weights.values.strides
    run = depth if _STREAMS == 1 else 1
    if is_fp4(weights.values):
        run = depth // weights.stretch_groups
    ahead = -(-row_bytes // tiles) if _STREAMS == 1 else panel_bytes // _STREAMS * VECTORS
    return rows, depth, run, row_bytes, ahead


@inline
def operands(
    weights: PanelArrays,
    offsets: Offsets,
    panels: tuple[int, int],
    share: tuple[int, int],
    first: int,
) -> tuple[Any, Any]:
    """Return a panel from its row `first` on, and what to prefetch meanwhile.

    `panels` is its number and the next one's address. `share` is a tile's number and their count.
    """
    (panel, following), (tile, tiles), values = panels, share, weights.values
    rows, columns = address(offsets.rows, (first,)), address(offsets.columns, (0,))
    upcoming = (
        pointer(following + values.strides[0] // _STREAMS * tile // tiles, np.uint8(0)),
        address(offsets.upcoming_rows, (tiles - 1, first)),
        address(offsets.upcoming_columns, (tiles - 1,)),
    )
    return (address(values, (panel,)), rows, columns), upcoming
