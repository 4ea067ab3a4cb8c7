"""Linear layers: cuBLAS, or for a few rows a Triton kernel that streams the weights once.

That kernel applies the gated activation in its epilogue. At the end of a branch, where the outputs
are too few to fill the GPU, it splits the sum and leaves the parts for the next norm to add.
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
from stage.kernels.gpu.jit import LaunchContext, cdiv, helper, kernel

ROW_TILES = 16, 64  # beyond the last, a matmul is bound by arithmetic and is left to cuBLAS
CUBLAS = "cuBLAS"


class MatmulTile(NamedTuple):
    outputs: int
    input_bytes: int
    stages: int


TILES = (
    MatmulTile(16, 512, stages=3),
    MatmulTile(32, 256, stages=5),
    MatmulTile(64, 256, stages=4),
    MatmulTile(128, 128, stages=4),
)


def candidates(rows: int) -> tuple[str | MatmulTile, ...]:
    return (CUBLAS, *TILES) if rows <= ROW_TILES[-1] else (CUBLAS,)


@dataclass(frozen=True, eq=False)
class Linear:
    context: LaunchContext
    weight: Tensor
    bias: Tensor | None
    kind: LinearKind

    def operation(self, rows: int) -> str:
        outputs, inputs = self.weight.shape
        tile, bias = _row_tile(rows), "" if self.bias is None else " with a bias"
        limit = f"up to {tile}" if tile else f"over {ROW_TILES[-1]}"
        return f"{self.kind} matmul of {outputs} x {inputs}{bias} for {limit} rows"

    def __call__(self, x: Tensor, /) -> Tensor:
        choice = self.context.chosen(self.operation(len(x)), candidates(len(x)))
        if isinstance(choice, MatmulTile):
            return self._stream_weights(x, choice)
        out = functional.linear(x, self.weight, self.bias)
        return rowwise.act_and_mul(out, self.kind) if self.kind.is_gated else out

    def lookup(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight).float()

    def _stream_weights(self, x: Tensor, tile: MatmulTile) -> Tensor:
        assert x.is_contiguous() and self.weight.is_contiguous()
        (rows, inputs), is_gated = x.shape, self.kind.is_gated
        outputs, block_inputs = len(self.weight) // (1 + is_gated), tile.input_bytes // x.itemsize
        programs, parts = cdiv(len(self.weight), tile.outputs), 1
        if self.kind is LinearKind.BRANCH:
            wanted = cdiv(2 * self.context.processors, programs)
            parts = min(wanted, cdiv(inputs, block_inputs), rowwise.MAX_PARTS.value)
            out = x.new_empty(parts, rows, outputs, dtype=torch.float32)
        else:
            out = x.new_empty(rows, outputs)
        _matmul[programs, parts](
            *(out, x, self.weight, self.bias, rows, outputs, inputs),
            CURVE=GATE_CURVES.get(self.kind),
            BLOCK_ROWS=_row_tile(rows),
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_INPUTS=block_inputs,
            HAS_PDL=self.context.has_pdl,
            launch_pdl=self.context.has_pdl,
            num_stages=tile.stages - (rows > ROW_TILES[0]),  # more rows take one stage's memory
        )
        return out


def _row_tile(rows: int) -> int | None:
    return next((tile for tile in ROW_TILES if rows <= tile), None)


@kernel
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    CURVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    HAS_PDL: tl.constexpr,
) -> None:
    """A program computes one part of the sum for a block of outputs, as weights times x transposed.

    In a gated block, the rows of gate and of up alternate.
    """
    STEP: tl.constexpr = 1 if CURVE is None else 2
    lane, part = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), tl.program_id(1)
    weight_row, is_output = (lane // STEP + lane % STEP * outputs)[:, None], lane < outputs * STEP
    weights = weight + weight_row.to(tl.int64) * inputs
    row = tl.arange(0, BLOCK_ROWS)[:, None]
    share = tl.cdiv(inputs, tl.num_programs(1) * BLOCK_INPUTS) * BLOCK_INPUTS
    begin = part * share

    # Weights never change, so the first block is fetched while the kernel before this one ends.
    first_weights = load_block(weights, is_output[:, None], begin, inputs, BLOCK_INPUTS)
    if HAS_PDL:
        gdc.gdc_wait()
        gdc.gdc_launch_dependents()
    first_x = load_block(x + row * inputs, row < rows, begin, inputs, BLOCK_INPUTS)
    acc = tl.full((BLOCK_OUTPUTS, BLOCK_ROWS), 0, tl.float32)
    for at in range(begin + BLOCK_INPUTS, tl.minimum(begin + share, inputs), BLOCK_INPUTS):
        left = load_block(weights, is_output[:, None], at, inputs, BLOCK_INPUTS)
        right = load_block(x + row * inputs, row < rows, at, inputs, BLOCK_INPUTS)
        acc = tl.dot(left, tl.trans(right), acc, input_precision="ieee")
    acc = tl.dot(first_weights, tl.trans(first_x), acc, input_precision="ieee")

    if bias is not None:
        acc += tl.load(bias + weight_row, is_output[:, None] & (part == 0), 0).to(tl.float32)
    result = tl.trans(acc).to(out.dtype.element_ty)
    if CURVE is not None:
        gate, up = tl.split(tl.reshape(result, (BLOCK_ROWS, BLOCK_OUTPUTS // 2, 2)))
        result = rowwise.gated(gate, up, CURVE)
    column = tl.program_id(0) * (BLOCK_OUTPUTS // STEP) + tl.arange(0, BLOCK_OUTPUTS // STEP)
    offsets = (part * rows + row) * outputs + column[None, :]
    tl.store(out + offsets, result, (row < rows) & (column < outputs)[None, :])


@helper
def load_block(
    rows: tl.tensor, mask: tl.tensor, first: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    column = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + column, mask & (column < width), 0)
