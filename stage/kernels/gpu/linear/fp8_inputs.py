"""Multiplies FP8 by FP8, at twice the rate of 16 bits, with torch's `_scaled_mm`.

That rounds the activations, so it is only for checkpoints that declare them to be FP8. They get a
scale for each row, or for each row and group if the weight has groups.
"""

import torch
import triton.language as tl
from torch import Tensor, _scaled_mm

from stage.kernels.gpu.conversions import quantize_rows
from stage.kernels.gpu.jit import BLOCK_ELEMENTS, LaunchContext, cdiv, kernel, next_power_of_2
from stage.kernels.gpu.linear.weights import DeviceWeight
from stage.kernels.quantization import FP8

# What `_scaled_mm` demands. It has scales by group only on Hopper, and from CUDA 12.9.
_MIN_CAPABILITY, _SIDE_MULTIPLE, _GROUP_SIZE, _ROW_MULTIPLE = (8, 9), 16, 128, 4
_MIN_CUDA_FOR_GROUPS = 12, 9


def applies(context: LaunchContext, weight: DeviceWeight, dtype: torch.dtype) -> bool:
    form, (outputs, inputs) = weight.format, weight.shape
    if not (form and form.allows_fp8_inputs and dtype.itemsize == 2):
        return False
    if outputs % _SIDE_MULTIPLE or inputs % (form.group_size or _SIDE_MULTIPLE):
        return False
    if form.group_size:
        cuda = torch.version.cuda  # None where a CPU stands in for the card
        is_old = cuda is not None and tuple(map(int, cuda.split("."))) < _MIN_CUDA_FOR_GROUPS
        return form.group_size == _GROUP_SIZE and context.capability[0] == 9 and not is_old
    return context.capability >= _MIN_CAPABILITY


def multiply(x: Tensor, weight: DeviceWeight, bias: Tensor | None) -> Tensor:
    elements, scales, *_ = weight.tensors
    assert x.is_contiguous() and scales is not None
    groups, padded_rows = len(scales), cdiv(len(x), _ROW_MULTIPLE) * _ROW_MULTIPLE
    rounded = x.new_empty(padded_rows, x.shape[1], dtype=torch.uint8)
    x_scales, width = x.new_empty(groups, padded_rows, dtype=torch.float32), x.shape[1] // groups
    padded = next_power_of_2(width)
    block = max(1, BLOCK_ELEMENTS // padded)
    _round_inputs[(cdiv(padded_rows * groups, block),)](
        rounded=rounded,
        scales=x_scales,
        x=x,
        rows=len(x),
        ROW_MULTIPLE=_ROW_MULTIPLE,
        GROUPS=groups,
        WIDTH=width,
        PADDED=padded,
        BLOCK=block,
        num_warps=4 if padded <= BLOCK_ELEMENTS else 16,
    )
    out = _scaled_mm(
        rounded.view(FP8),
        elements.view(FP8).T,
        scale_a=x_scales.T,
        scale_b=scales.float(),
        bias=bias,
        out_dtype=x.dtype,
    )
    return out[: len(x)]


@kernel
def _round_inputs(
    rounded: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    ROW_MULTIPLE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program rounds `BLOCK` groups of `WIDTH` inputs. The rows that pad the result are zeros."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, padded_rows = index // GROUPS, tl.cdiv(rows, ROW_MULTIPLE) * ROW_MULTIPLE
    column = tl.arange(0, PADDED)[None, :]
    offsets = index.to(tl.int64) * WIDTH + column
    values = tl.load(x + offsets, (row < rows) & (column < WIDTH), 0).to(tl.float32)
    stored, own_scales = quantize_rows(values, True)
    tl.store(rounded + offsets, stored, (row < padded_rows) & (column < WIDTH))
    tl.store(scales + index % GROUPS * padded_rows + row, own_scales, row < padded_rows)
