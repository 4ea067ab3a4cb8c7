"""Rounds a weight to low bits as it is loaded."""

import torch
from torch import Tensor

from stage.kernels.quantization import E8M0, FP4_VALUES, FP8, QuantizedWeight, quantize
from stage.loading.quantized.base import Scheme
from stage.loading.quantized.fp4 import Mxfp4, Nvfp4

_BLOCK_ELEMENTS = 2**18  # so that the float32 copies of a block stay in the cache


def round_weight(weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    """Return what `quantize` does, without ever holding the whole weight in float32."""
    outputs, inputs = weight.shape
    values = weight.new_empty(outputs, inputs, dtype=FP8 if dtype == FP8 else torch.uint8)
    scales = weight.new_empty(outputs, 1, dtype=torch.float32)
    step = max(1, _BLOCK_ELEMENTS // inputs)
    for start in () if weight.is_meta else range(0, outputs, step):
        rows = slice(start, start + step)
        block = quantize(weight[rows], dtype)
        values[rows], scales[rows] = block.values, block.scales
    return QuantizedWeight(values, scales, group_size=inputs)


def imitate(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Round a random weight to the bits and groups of a scheme, so that it costs as much."""
    outputs, inputs = weight.shape
    scheme.check_fits(inputs)
    rounded = round_weight(weight, FP8 if scheme.kind == "fp8" else torch.int8)
    values, scales = rounded.values, rounded.scales.repeat(1, scheme.grid(outputs, inputs)[1])
    if isinstance(scheme, Mxfp4 | Nvfp4):
        return _as_fp4(values, scales, scheme)
    if scheme.bits == 4:
        values = (values.clamp(max=247) + 8) >> 4
        values, scales = values[:, 0::2] | values[:, 1::2] << 4, scales * 16
    return QuantizedWeight(
        values=values,
        scales=scales.to(weight.dtype),
        group_size=scheme.group_size(inputs),
        bits=scheme.bits,
        allows_fp8_inputs=scheme.allows_fp8_inputs,
    )


def _as_fp4(values: Tensor, scales: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Round int8 further. MXFP4's scales become powers of two, which changes the weight's size."""
    step = 127 / max(FP4_VALUES)
    errors = (torch.arange(256)[:, None] - 128) / step - torch.tensor(FP4_VALUES)
    codes = errors.abs().argmin(dim=1).to(values.device, torch.uint8)[values.int()]
    values, scales, size = codes[:, 0::2] | codes[:, 1::2] << 4, scales * step, scheme.block[1]
    if isinstance(scheme, Mxfp4):
        return QuantizedWeight(values, scales.to(E8M0), size, 4)
    ones = torch.ones_like(scales, dtype=FP8)
    return QuantizedWeight(values, ones, size, 4, row_scales=scales[:, :1].clone())
