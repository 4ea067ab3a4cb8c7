"""The Triton matmul of experts, over a grid of blocks of pairs.

A block holds pairs of one expert, so a popular expert gets more programs and not longer ones. The
grid has room for the most blocks that any routing can give, and spare programs end at once.
"""

import triton.language as tl
from torch import Tensor

from stage.kernels.base import GATE_CURVES, LinearKind
from stage.kernels.gpu.experts.routing import Pairs
from stage.kernels.gpu.jit import cdiv, helper, kernel, next_power_of_2
from stage.kernels.gpu.linear import blocks
from stage.kernels.gpu.linear.matmul import MatmulTile
from stage.kernels.gpu.linear.weights import DeviceWeight

_NEIGHBOURS = 8  # blocks that run together, so that the cache serves the weights that they share
_REORDERED = 1024  # inputs, for one program


def multiply(
    x: Tensor,
    weights: DeviceWeight,
    bias: Tensor | None,
    pairs: Pairs,
    tile: MatmulTile,
    kind: LinearKind,
) -> Tensor:
    """Return a row for each pair. `x` has the batch's rows in the first matmul, or the pairs'."""
    assert x.is_contiguous()
    total, count, (lanes, inputs) = len(pairs.rows), len(pairs.ends), weights.shape
    pair_rows, padded = pairs.rows if kind.has_activation else None, next_power_of_2(count)
    if (order := weights.tensors.input_order) is not None:
        reordered = x.new_empty(total, inputs)
        _reorder_inputs[total, cdiv(inputs, _REORDERED)](
            reordered, x, pair_rows, pairs.ends, order, inputs, count, padded, _REORDERED
        )
        x, pair_rows = reordered, None
    out = x.new_empty(total, lanes // (1 + kind.is_gated))
    chosen = min(count, total)  # each of which needs one pair for its first block
    most_blocks = chosen + (total - chosen) // tile.rows
    together = min(_NEIGHBOURS, most_blocks)
    _expert_matmul[together, cdiv(lanes, tile.outputs), cdiv(most_blocks, together)](
        out=out,
        x=x,
        bias=bias,
        pair_rows=pair_rows,
        ends=pairs.ends,
        outputs=out.shape[1],
        **weights.arguments,
        COUNT=count,
        PADDED=padded,
        CURVE=GATE_CURVES.get(kind),
        **tile.arguments(x),
    )
    return out


@kernel
def _expert_matmul(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    pair_rows: tl.tensor,
    ends: tl.tensor,
    outputs: tl.tensor,
    weight: tl.tuple,
    sizes: tl.tuple,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    CURVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    index = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    expert, first, end = _find_block(ends, index, COUNT, PADDED, BLOCK_ROWS)
    if expert < COUNT:
        pair = first + tl.arange(0, BLOCK_ROWS)[:, None]
        is_pair, row, inputs = pair < end, pair, sizes.inputs
        if pair_rows is not None:
            row = tl.load(pair_rows + pair, is_pair, 0)
        sources, first_lane = x + row.to(tl.int64) * inputs, tl.program_id(1) * BLOCK_OUTPUTS
        own = blocks.rows_of_lanes(first_lane, sizes, CURVE, BLOCK_OUTPUTS)
        sums = tl.full((BLOCK_OUTPUTS, BLOCK_ROWS), 0, tl.float32)
        for at in tl.range(0, inputs, BLOCK_INPUTS, num_stages=STAGES):
            values, scales = blocks.load_weights(
                weight, sizes, expert, own, at, FORMAT, DTYPE, BLOCK_INPUTS, IS_RAGGED
            )
            block = blocks.load_columns(sources, is_pair, at, inputs, BLOCK_INPUTS, IS_RAGGED)
            sums = blocks.add_product(sums, weight, values, scales, block, FORMAT)
        sums = blocks.scale_rows(sums, weight, sizes, expert, own, FORMAT)
        if bias is not None:
            sums += tl.load(bias + expert * sizes.outputs + own).to(tl.float32)
        targets = out + pair.to(tl.int64) * outputs
        blocks.store_outputs(targets, is_pair, first_lane, sums, outputs, CURVE)


@helper
def _find_block(
    ends: tl.tensor,
    index: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    """Return a block's expert, its first pair and the end of that expert's pairs.

    Beyond the last block, the expert is `COUNT` or more.
    """
    each = tl.arange(0, PADDED)
    stops = tl.load(ends + each, each < COUNT, 0)
    starts = tl.load(ends + each - 1, (each > 0) & (each < COUNT), 0)
    counts = tl.cdiv(stops - starts, PAIRS)
    block_ends = tl.cumsum(counts, axis=0)
    expert = tl.sum((block_ends <= index).to(tl.int32), axis=0)
    firsts = starts + (index - (block_ends - counts)) * PAIRS
    first = tl.sum(tl.where(each == expert, firsts, 0), axis=0)
    return expert, first, tl.load(ends + expert, expert < COUNT, 0)


@kernel
def _reorder_inputs(
    out: tl.tensor,
    x: tl.tensor,
    pair_rows: tl.tensor,
    ends: tl.tensor,
    input_order: tl.tensor,
    INPUTS: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give each pair its inputs in the order of its expert's columns."""
    pair, each = tl.program_id(0), tl.arange(0, PADDED)
    expert = tl.sum((tl.load(ends + each, each < COUNT, pair + 1) <= pair).to(tl.int32), axis=0)
    row = pair if pair_rows is None else tl.load(pair_rows + pair)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(input_order + expert * INPUTS + column, column < INPUTS, 0)
    values = tl.load(x + row.to(tl.int64) * INPUTS + source)
    tl.store(out + pair.to(tl.int64) * INPUTS + column, values, column < INPUTS)
