"""The formats of weights that the GPU's benchmarks compare."""

import torch

from stage.kernels.quantization import E8M0, FP8, QuantizedWeight, Weight

# Each is (type of values, bits, group size or None for a row, type of scales, whether with zeros).
FORMATS = {
    "unquantised": None,
    "int8 by row": (torch.uint8, 8, None, torch.float32, False),
    "FP8 by row": (FP8, 8, None, torch.float32, False),
    "FP8 by 128": (FP8, 8, 128, torch.float32, False),
    "int4 by 128 with zeros": (torch.uint8, 4, 128, torch.float16, True),
    "int4 by 32": (torch.uint8, 4, 32, torch.bfloat16, False),
    "int4 by 32 with zeros": (torch.uint8, 4, 32, torch.float16, True),
    "MXFP4": (torch.uint8, 4, 32, E8M0, False),
    "NVFP4": (torch.uint8, 4, 16, FP8, False),
}


def valueless_weight(name: str, outputs: int, inputs: int) -> Weight:
    """Return a weight that has only a shape and a format. In FP8, it allows FP8 inputs."""
    with torch.device("meta"):
        if not FORMATS[name]:
            return torch.empty(outputs, inputs)
        dtype, bits, group_size, scale_dtype, has_zeros = FORMATS[name]
        groups = outputs, -(-inputs // (group_size or inputs))
        return QuantizedWeight(
            values=torch.empty(outputs, inputs * bits // 8, dtype=dtype),
            scales=torch.empty(groups, dtype=scale_dtype),
            group_size=group_size or inputs,
            bits=bits,
            zeros=torch.empty(groups, dtype=torch.uint8) if has_zeros else None,
            allows_fp8_inputs=dtype == FP8,
            row_scales=torch.empty(outputs, 1) if scale_dtype == FP8 else None,
        )
