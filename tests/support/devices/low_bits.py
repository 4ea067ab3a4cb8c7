"""Random weights in the forms that differ for a kernel."""

import torch

from stage.kernels.quantization import E8M0, FP8, QuantizedWeight

# Each is (type of values, bits, group size or None for a row, type of scales, zeros, input order).
FORMATS = {
    "int8 by row": (torch.uint8, 8, None, torch.float32, False, False),
    "fp8 by row": (FP8, 8, None, torch.float32, False, False),
    "fp8 by 128": (FP8, 8, 128, torch.float32, False, False),
    "int8 by 24 with zeros": (torch.uint8, 8, 24, torch.float16, True, False),
    "int4 by 128": (torch.uint8, 4, 128, torch.float16, False, False),
    "int4 by 8": (torch.uint8, 4, 8, torch.bfloat16, False, False),
    "int4 by 32 with zeros": (torch.uint8, 4, 32, torch.float16, True, False),
    "int4 by 32 reordered": (torch.uint8, 4, 32, torch.float16, True, True),
    "mxfp4": (torch.uint8, 4, 32, E8M0, False, False),
    "nvfp4": (torch.uint8, 4, 16, FP8, False, False),
}


def random_weight(name, outputs, inputs):
    """Its outputs are about as large as its inputs, and its scales differ up to fourfold.

    In FP8, it allows FP8 inputs.
    """
    dtype, bits, group_size, scale_dtype, has_zeros, has_order = FORMATS[name]
    group_size = group_size or inputs
    groups = outputs, -(-inputs // group_size)
    if dtype == FP8:
        values, spread = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(FP8), 100
    else:
        values, spread = torch.randint(256, (outputs, inputs * bits // 8), dtype=dtype), 2**bits / 2
    scales = (0.4 + 1.2 * torch.rand(groups)) / spread / inputs**0.5
    zeros = torch.randint(2**bits, groups, dtype=torch.uint8) if has_zeros else None
    order = torch.randperm(inputs).int() if has_order else None
    row_scales = (1 + torch.rand(outputs, 1)) / 1024 if scale_dtype == FP8 else None
    scales = scales if row_scales is None else scales / row_scales
    return QuantizedWeight(
        values, scales.to(scale_dtype), group_size, bits, zeros, order, dtype == FP8, row_scales
    )
