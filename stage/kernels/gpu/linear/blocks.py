"""How a kernel loads a block of a weight and multiplies by it. Low bits are widened in registers.

Widening costs more instructions than the product does. So scales multiply sums wherever they can:
a row's scale its whole sum, and a group's scale the sum over one block of inputs.

A *lane* is a row of a weight as a kernel counts them: in a gated weight, gate's and up's alternate.
`FORMAT` is None for a plain weight, and otherwise the first four fields of its `Format`.
"""

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.gpu import rowwise
from stage.kernels.gpu.conversions import (
    INTEGER_DIVISOR,
    multiply_add,
    place_fp4,
    to_type,
    widen_fp4,
    widen_fp8,
    widen_integers,
)
from stage.kernels.gpu.jit import cdiv, helper, kernel
from stage.kernels.gpu.linear.weights import INT4_RUN, DeviceWeight

_RUN = tl.constexpr(INT4_RUN)
# With more rows of inputs than this, a block has as many sums to scale as it has weights.
_MAX_SCALED_ROWS = tl.constexpr(64)
_WIDENED_ROWS, _WIDENED_INPUTS = 8, 512  # of one program


@helper
def rows_of_lanes(
    first: tl.tensor, sizes: tl.tuple, CURVE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Return the weight's row for each lane, as a column. Lanes beyond the last repeat it."""
    lane = tl.minimum(first + tl.arange(0, LANES)[:, None], sizes.outputs - 1)
    if CURVE is not None:
        lane = lane // 2 + lane % 2 * (sizes.outputs // 2)
    return lane


@helper
def load_columns(
    rows: tl.tensor,
    mask: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    IS_RAGGED: tl.constexpr,
) -> tl.tensor:
    """Load `BLOCK` columns from `first` on. They may pass the width only if `IS_RAGGED`."""
    column = tl.arange(0, BLOCK)[None, :]
    if IS_RAGGED:
        mask &= column < width - first
    return tl.load(rows + column + first, mask, 0)


@helper
def load_weights(
    weight: tl.tuple,
    sizes: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_RAGGED: tl.constexpr,
) -> tl.tuple:
    """Return the unscaled values of some rows at `BLOCK` inputs from `first` on, and their scales.

    The scales are a column if the block lies in one group. Beyond the last input, all are finite.
    """
    BITS: tl.constexpr = None if FORMAT is None else FORMAT[1]
    PACKED: tl.constexpr = 8 if BITS == 4 else 1
    width = sizes.row_elements
    rows = weight.elements + (expert * sizes.outputs + row).to(tl.int64) * width
    values = load_columns(rows, True, first // PACKED, width, BLOCK // PACKED, IS_RAGGED)
    scales = 1.0
    if FORMAT is not None:
        scales = _spread(_load_scales(weight, sizes, expert, row, first, FORMAT, BLOCK), BLOCK)
        if FORMAT[0]:
            values = widen_fp8(values)
        elif FORMAT[3]:
            values = widen_fp4(_unpack(values, True, DTYPE), DTYPE)
        else:
            if weight.zeros is None:
                offsets = tl.full((1, 1), -128 / INTEGER_DIVISOR, tl.float32)
            else:
                zeros = _load_by_group(weight.zeros, sizes, expert, row, first, FORMAT[2], BLOCK)
                offsets = _spread(
                    -widen_integers(zeros, tl.full((1, 1), 0, tl.float32), DTYPE), BLOCK
                )
            if BITS == 4:
                values = _unpack(values, False, DTYPE)
            values = widen_integers(values, offsets, DTYPE)
    return values, scales


@helper
def _unpack(words: tl.tensor, IS_FP4: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Unpack words into 16 times each int4, or FP4 that is placed. On Hopper no data moves."""
    ROWS: tl.constexpr = words.shape[0]
    INPUTS: tl.constexpr = words.shape[1] * 8
    pairs = tl.join(
        tl.join(_pair(words << 4, IS_FP4, DTYPE), _pair(words, IS_FP4, DTYPE)),
        tl.join(_pair(words >> 4, IS_FP4, DTYPE), _pair(words >> 8, IS_FP4, DTYPE)),
    )
    runs = tl.reshape(pairs, (ROWS, INPUTS // _RUN, 4, 2, 2, 2))
    return tl.reshape(tl.permute(runs, (0, 1, 5, 4, 2, 3)), (ROWS, INPUTS))


@helper
def _pair(words: tl.tensor, IS_FP4: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    both = place_fp4(words, DTYPE) if IS_FP4 else words & 0x00F000F0
    return tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))


@helper
def _load_scales(
    weight: tl.tuple,
    sizes: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the float32 factors that turn the widened values of a block into its weights."""
    scales = _load_by_group(weight.scales, sizes, expert, row, first, FORMAT[2], BLOCK)
    if not FORMAT[3]:
        scales = scales.to(tl.float32)
        scales *= 1 if FORMAT[0] else INTEGER_DIVISOR / 2 ** (8 - FORMAT[1])
    elif weight.row_scales is None:  # MXFP4 stores exponents
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scales = widen_fp8(scales).to(tl.float32)
    return scales


@helper
def _load_by_group(
    table: tl.tensor,
    sizes: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the scales or the zeros of a block: a column for each span of its inputs."""
    if GROUP is None:
        entries = tl.load(table + expert * sizes.group_entries + row)
    else:
        SPAN: tl.constexpr = min(GROUP & -GROUP, BLOCK)  # neighbours that always share a group
        groups = (sizes.inputs + GROUP - 1) // GROUP
        group = (first + tl.arange(0, BLOCK // SPAN)[None, :] * SPAN) // GROUP
        group = expert * groups + tl.minimum(group, groups - 1)
        # Triton fetches ahead only loads of at least 4 bytes, so an entry comes with its word.
        BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
        SHARERS: tl.constexpr = 32 // BITS
        own = table.to(tl.pointer_type(tl.int32)) + row // SHARERS
        words = tl.load(own + group * (sizes.group_entries // SHARERS))
        if SHARERS > 1:
            # Triton widens weights where they are multiplied only if all they depend on is loaded
            # or constant. So the shift passes through a load that reads nothing.
            words >>= tl.load(own, sizes.inputs < 0, (row % SHARERS * BITS).to(tl.int32))
        entries = words.to(tl.core.get_int_dtype(BITS, signed=True))
        entries = entries.to(table.dtype.element_ty, bitcast=True)
    return entries


@helper
def _spread(entries: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Repeat the scales or the zeros of a block for each of its weights. A column stays one."""
    ROWS: tl.constexpr = entries.shape[0]
    SPANS: tl.constexpr = entries.shape[1]
    if SPANS > 1:
        entries = tl.broadcast_to(entries[:, :, None], (ROWS, SPANS, BLOCK // SPANS))
        entries = tl.reshape(entries, (ROWS, BLOCK))
    return entries


@helper
def add_product(
    sums: tl.tensor,
    weight: tl.tuple,
    values: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Add a block of weights times `x` transposed to the sums. A row's scale is left for later."""
    GROUP: tl.constexpr = None if FORMAT is None else FORMAT[2]
    if GROUP is None:
        sums = tl.dot(to_type(values, x.dtype), tl.trans(x), sums, input_precision="ieee")
    elif scales.shape[1] == 1 and x.shape[0] <= _MAX_SCALED_ROWS:
        sums += tl.dot(to_type(values, x.dtype), tl.trans(x), input_precision="ieee") * scales
    else:
        if FORMAT[0] or x.dtype == tl.float32:  # the scales of FP8 are too small for float16
            scaled = (values.to(tl.float32) * scales).to(x.dtype)
        elif FORMAT[3] or weight.scales.dtype.element_ty == x.dtype:
            scaled = values * scales.to(x.dtype)
        else:  # what rounding takes from a scale is given back, so a weight is rounded only once
            rounded = scales.to(x.dtype)
            scaled = multiply_add(values, rounded, values * (scales - rounded).to(x.dtype))
        sums = tl.dot(scaled, tl.trans(x), sums, input_precision="ieee")
    return sums


@helper
def scale_rows(
    sums: tl.tensor,
    weight: tl.tuple,
    sizes: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Complete the sums of a weight that has a scale for each row."""
    if FORMAT is not None:
        if FORMAT[2] is None:
            sums *= _load_scales(weight, sizes, expert, row, 0, FORMAT, 1)
        elif weight.row_scales is not None:
            sums *= tl.load(weight.row_scales + expert * sizes.outputs + row)
    return sums


@helper
def store_outputs(
    rows: tl.tensor,
    is_row: tl.tensor,
    first_lane: tl.tensor,
    sums: tl.tensor,
    outputs: tl.tensor,
    CURVE: tl.constexpr,
) -> None:
    """Store the lanes' sums in rows of `outputs` elements, after the activation if there is one."""
    result, first = tl.trans(sums).to(rows.dtype.element_ty), first_lane
    if CURVE is not None:
        gate, up = tl.split(tl.reshape(result, (sums.shape[1], sums.shape[0] // 2, 2)))
        result, first = rowwise.gated(gate, up, CURVE), first_lane // 2
    column = tl.multiple_of(first, result.shape[1]) + tl.arange(0, result.shape[1])[None, :]
    tl.store(rows + column, result, is_row & (column < outputs))


def widened(weight: DeviceWeight, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """Return a low-bit weight or some of its rows as floats, with its columns in stored order."""
    count, inputs = weight.shape[0] if rows is None else len(rows), weight.shape[1]
    out = weight.tensors.elements.new_empty(count, inputs, dtype=dtype)
    _widen[cdiv(count, _WIDENED_ROWS), cdiv(inputs, _WIDENED_INPUTS)](
        out, rows, count, **weight.arguments, BLOCK_ROWS=_WIDENED_ROWS, BLOCK=_WIDENED_INPUTS
    )
    return out


@kernel
def _widen(
    out: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    weight: tl.tuple,
    sizes: tl.tuple,
    FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row, first = tl.minimum(index, rows - 1), tl.program_id(1) * BLOCK
    if chosen is not None:
        row = tl.load(chosen + row)
    values, scales = load_weights(weight, sizes, 0, row, first, FORMAT, tl.float32, BLOCK, True)
    wide, column = values.to(tl.float32) * scales, first + tl.arange(0, BLOCK)[None, :]
    if weight.row_scales is not None:
        wide *= tl.load(weight.row_scales + row)
    targets = out + index.to(tl.int64) * sizes.inputs + column
    tl.store(targets, wide, (index < rows) & (column < sizes.inputs))
