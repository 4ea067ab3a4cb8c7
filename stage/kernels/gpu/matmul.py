"""Linear layers: cuBLAS, or for a few rows a Triton kernel that streams the weights once.

That kernel applies the gated activation in its epilogue. At the end of a branch, where the outputs
are too few to fill the GPU, it splits the sum and leaves the parts for the next norm to add.
Low-bit weights, which cuBLAS cannot widen, take that kernel for any number of rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.language.extra.cuda import gdc

from stage.kernels.base import GATE_CURVES, LinearKind
from stage.kernels.gpu import rowwise
from stage.kernels.gpu.jit import LaunchContext, cdiv, kernel
from stage.kernels.gpu.weights import DeviceWeight, load_block, load_weights

ROW_TILES = 16, 64  # beyond the last, a matmul is bound by arithmetic
MANY_ROWS = 128  # that a program then takes
CUBLAS = "cuBLAS"


class MatmulTile(NamedTuple):
    outputs: int
    input_bytes: int
    stages: int
    warps: int = 4


TILES = (
    MatmulTile(16, 512, stages=3),
    MatmulTile(32, 256, stages=5),
    MatmulTile(64, 256, stages=4),
    MatmulTile(128, 128, stages=4),
)
MANY_ROW_TILES = MatmulTile(64, 128, stages=4), MatmulTile(128, 128, stages=4, warps=8)


def candidates(rows: int, has_low_bits: bool) -> tuple[str | MatmulTile, ...]:
    if has_low_bits:
        return TILES if rows <= ROW_TILES[-1] else MANY_ROW_TILES
    return (CUBLAS, *TILES) if rows <= ROW_TILES[-1] else (CUBLAS,)


@dataclass(frozen=True, eq=False)
class Linear:
    context: LaunchContext
    weight: DeviceWeight
    bias: Tensor | None
    kind: LinearKind

    def operation(self, rows: int) -> str:
        bias = "" if self.bias is None else " with a bias"
        limit = f"over {ROW_TILES[-1]}" if rows > ROW_TILES[-1] else f"up to {_row_tile(rows)}"
        return f"{self.kind} matmul of {self.weight.description}{bias} for {limit} rows"

    def candidates(self, rows: int) -> tuple[str | MatmulTile, ...]:
        return candidates(rows, has_low_bits=self.weight.format is not None)

    def __call__(self, x: Tensor, /) -> Tensor:
        choice = self.context.chosen(self.operation(len(x)), self.candidates(len(x)))
        if isinstance(choice, MatmulTile):
            return self._stream_weights(x, choice)
        out = functional.linear(x, self.weight.tensors.elements, self.bias)
        return rowwise.act_and_mul(out, self.kind) if self.kind.is_gated else out

    def lookup(self, tokens: Tensor) -> Tensor:
        return self.weight.lookup(tokens)

    def _stream_weights(self, x: Tensor, tile: MatmulTile) -> Tensor:
        assert x.is_contiguous()
        rows, (lanes, inputs) = len(x), self.weight.shape
        outputs, block_inputs = lanes // (1 + self.kind.is_gated), tile.input_bytes // x.itemsize
        row_blocks, lane_blocks, parts = cdiv(rows, _row_tile(rows)), cdiv(lanes, tile.outputs), 1
        if self.kind is LinearKind.BRANCH:
            wanted = cdiv(2 * self.context.processors, row_blocks * lane_blocks)
            parts = min(wanted, cdiv(inputs, block_inputs), rowwise.MAX_PARTS.value)
            out = x.new_empty(parts, rows, outputs, dtype=torch.float32)
        else:
            out = x.new_empty(rows, outputs)
        # Programs that share weights are neighbours, so that the cache serves all but one.
        _matmul[row_blocks, lane_blocks, parts](
            *(out, x, self.bias, rows, outputs),
            **self.weight.arguments,
            CURVE=GATE_CURVES.get(self.kind),
            BLOCK_ROWS=_row_tile(rows),
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_INPUTS=block_inputs,
            HAS_PDL=self.context.has_pdl,
            launch_pdl=self.context.has_pdl,
            num_warps=tile.warps,
            num_stages=tile.stages - (rows > ROW_TILES[0]),  # more rows take one stage's memory
        )
        return out


def _row_tile(rows: int) -> int:
    return next((tile for tile in ROW_TILES if rows <= tile), MANY_ROWS)


@kernel
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    weight: tl.tuple,
    lanes: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    CURVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    HAS_PDL: tl.constexpr,
) -> None:
    """A program computes one part of the sum for some lanes, as weights times x transposed."""
    STEP: tl.constexpr = 1 if CURVE is None else 2
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    share = tl.cdiv(inputs, tl.num_programs(2) * BLOCK_INPUTS) * BLOCK_INPUTS
    part, sources, is_row = tl.program_id(2), x + row * inputs, row < rows
    begin = part * share

    # Weights never change, so the first block is fetched while the kernel before this one ends.
    first_weights = load_weights(
        weight, 0, lane, begin, lanes, inputs, width, FORMAT, STEP, BLOCK_INPUTS
    ).to(x.dtype.element_ty)
    if HAS_PDL:
        gdc.gdc_wait()
        gdc.gdc_launch_dependents()
    first_x = load_block(sources, is_row, begin, inputs, BLOCK_INPUTS)
    acc = tl.full((BLOCK_OUTPUTS, BLOCK_ROWS), 0, tl.float32)
    for at in range(begin + BLOCK_INPUTS, tl.minimum(begin + share, inputs), BLOCK_INPUTS):
        left = load_weights(weight, 0, lane, at, lanes, inputs, width, FORMAT, STEP, BLOCK_INPUTS)
        right = load_block(sources, is_row, at, inputs, BLOCK_INPUTS)
        acc = tl.dot(left.to(right.dtype), tl.trans(right), acc, input_precision="ieee")
    acc = tl.dot(first_weights, tl.trans(first_x), acc, input_precision="ieee")

    if bias is not None:
        own = bias + lane // STEP + lane % STEP * outputs
        acc += tl.load(own, (lane < lanes) & (part == 0), 0).to(tl.float32)
    result = tl.trans(acc).to(out.dtype.element_ty)
    if CURVE is not None:
        gate, up = tl.split(tl.reshape(result, (BLOCK_ROWS, BLOCK_OUTPUTS // 2, 2)))
        result = rowwise.gated(gate, up, CURVE)
    column = tl.program_id(1) * (BLOCK_OUTPUTS // STEP) + tl.arange(0, BLOCK_OUTPUTS // STEP)
    offsets = (part * rows + row) * outputs + column[None, :]
    tl.store(out + offsets, result, is_row & (column < outputs)[None, :])
