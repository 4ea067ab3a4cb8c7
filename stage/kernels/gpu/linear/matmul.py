"""The Triton matmul, which streams the weights once if the rows are few.

It applies the gated activation in its epilogue. At the end of a branch, where the outputs are too
few to fill the GPU, it splits the sum and leaves the parts for the next norm to add.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc

from stage.kernels.base import GATE_CURVES, LinearKind
from stage.kernels.gpu import rowwise
from stage.kernels.gpu.jit import LaunchContext, cdiv, kernel
from stage.kernels.gpu.linear import blocks
from stage.kernels.gpu.linear.weights import DeviceWeight, Format


class MatmulTile(NamedTuple):
    """What one program of a matmul takes at a time, and how it runs."""

    rows: int
    outputs: int
    input_bytes: int  # of a row of activations
    stages: int
    warps: int = 4

    def arguments(self, x: Tensor) -> dict[str, int]:
        """Return the arguments of a kernel that multiplies these activations."""
        inputs = self.input_bytes // x.itemsize
        return {
            "BLOCK_ROWS": self.rows,
            "BLOCK_OUTPUTS": self.outputs,
            "BLOCK_INPUTS": inputs,
            "IS_RAGGED": x.shape[1] % inputs > 0,
            "STAGES": self.stages,
            "num_warps": self.warps,
        }


# Each warp has 16 outputs, so no two widen the same weight. The inputs of a block are one group of
# the usual size, unless the rows are so many that the weights are scaled and not the sums.
_LOW_BIT_TILES = (
    MatmulTile(16, 64, 256, stages=4),
    MatmulTile(16, 32, 256, stages=5, warps=2),
    MatmulTile(16, 128, 256, stages=3, warps=8),
    MatmulTile(64, 64, 256, stages=3),
    MatmulTile(64, 128, 256, stages=2, warps=8),
    MatmulTile(128, 128, 128, stages=3, warps=8),
    MatmulTile(128, 64, 128, stages=3),
)
LARGE_TILE = MatmulTile(128, 256, 128, stages=3, warps=8)
_LARGE_LOW_BIT_TILES = (
    *(tile._replace(stages=max(4, tile.stages + 1)) for tile in _LOW_BIT_TILES),
    LARGE_TILE,
)
_USUAL_GROUP = 128


def low_bit_tiles(context: LaunchContext, form: Format, rows: int) -> tuple[MatmulTile, ...]:
    """Return the tiles for this many rows. A card with room gets more stages and a larger tile."""
    tiles = list(_LARGE_LOW_BIT_TILES if context.has_large_tiles else _LOW_BIT_TILES)
    height = next((tile.rows for tile in tiles if rows <= tile.rows), LARGE_TILE.rows)
    if form.bits == 4 and context.capability[0] == 9:
        # Words of int4 are laid out for Hopper's own instruction, which takes 64 outputs or more.
        # With several groups in a block, a warp that has twice the outputs loads scales in pairs.
        # It has the registers for that only with the fewest rows.
        tiles = [tile for tile in tiles if tile.outputs >= 64]
        if (form.group_size or _USUAL_GROUP) < _USUAL_GROUP and height == 16:
            tiles = [tile._replace(warps=4) for tile in tiles]
    return tuple(tile for tile in tiles if tile.rows == height)


def multiply(
    context: LaunchContext,
    x: Tensor,
    weight: DeviceWeight,
    bias: Tensor | None,
    kind: LinearKind,
    tile: MatmulTile,
) -> Tensor:
    assert x.is_contiguous()
    rows, (lanes, inputs) = len(x), weight.shape
    row_blocks, lane_blocks, parts = cdiv(rows, tile.rows), cdiv(lanes, tile.outputs), 1
    if kind is LinearKind.BRANCH:
        wanted = cdiv(2 * context.processors, row_blocks * lane_blocks)
        parts = min(wanted, cdiv(inputs * x.itemsize, tile.input_bytes), rowwise.MAX_PARTS.value)
        out = x.new_empty(parts, rows, lanes, dtype=torch.float32)
    else:
        out = x.new_empty(rows, lanes // (1 + kind.is_gated))
    # Programs that share weights are neighbours, so that the cache serves all but one.
    _matmul[row_blocks, lane_blocks, parts](
        out=out,
        x=x,
        bias=bias,
        rows=rows,
        outputs=out.shape[-1],
        **weight.arguments,
        CURVE=GATE_CURVES.get(kind),
        **tile.arguments(x),
        HAS_PDL=context.has_pdl,
        launch_pdl=context.has_pdl,
    )
    return out


@kernel
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    weight: tl.tuple,
    sizes: tl.tuple,
    FORMAT: tl.constexpr,
    CURVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    STAGES: tl.constexpr,
    HAS_PDL: tl.constexpr,
) -> None:
    """A program computes one part of the sum for some lanes, as weights times x transposed."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    first_lane, inputs = tl.program_id(1) * BLOCK_OUTPUTS, sizes.inputs
    own = blocks.rows_of_lanes(first_lane, sizes, CURVE, BLOCK_OUTPUTS)
    part, sources, is_row = tl.program_id(2), x + row * inputs, row < rows
    count = tl.cdiv(inputs, BLOCK_INPUTS)  # which is no less than that of the parts
    begin = part * count // tl.num_programs(2) * BLOCK_INPUTS
    end = (part + 1) * count // tl.num_programs(2) * BLOCK_INPUTS

    # Weights never change, so the first block is fetched while the kernel before this one ends.
    first_values, first_scales = blocks.load_weights(
        weight, sizes, 0, own, begin, FORMAT, DTYPE, BLOCK_INPUTS, IS_RAGGED
    )
    if HAS_PDL:
        gdc.gdc_wait()
        gdc.gdc_launch_dependents()
    first_x = blocks.load_columns(sources, is_row, begin, inputs, BLOCK_INPUTS, IS_RAGGED)
    sums = tl.full((BLOCK_OUTPUTS, BLOCK_ROWS), 0, tl.float32)
    for at in tl.range(begin + BLOCK_INPUTS, end, BLOCK_INPUTS, num_stages=STAGES):
        values, scales = blocks.load_weights(
            weight, sizes, 0, own, at, FORMAT, DTYPE, BLOCK_INPUTS, IS_RAGGED
        )
        block = blocks.load_columns(sources, is_row, at, inputs, BLOCK_INPUTS, IS_RAGGED)
        sums = blocks.add_product(sums, weight, values, scales, block, FORMAT)
    sums = blocks.add_product(sums, weight, first_values, first_scales, first_x, FORMAT)

    sums = blocks.scale_rows(sums, weight, sizes, 0, own, FORMAT)
    if bias is not None:
        sums += tl.load(bias + own, part == 0, 0).to(tl.float32)
    targets = out + (part * rows + row) * outputs
    blocks.store_outputs(targets, is_row, first_lane, sums, outputs, CURVE)
