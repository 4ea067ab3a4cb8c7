"""Rounds a weight to eight bits as it is loaded."""

import torch
from torch import Tensor

from stage.kernels.quantization import FP8, QuantizedWeight, quantize

_BLOCK_ELEMENTS = 2**18  # so that the float32 copies of a block stay in the cache


def row_blocks(outputs: int, inputs: int) -> list[slice]:
    step = max(1, _BLOCK_ELEMENTS // inputs)
    return [slice(start, start + step) for start in range(0, outputs, step)]


def round_weight(weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    """Return what `quantize` does, without ever holding the whole weight in float32."""
    outputs, inputs = weight.shape
    values = torch.empty(outputs, inputs, dtype=FP8 if dtype == FP8 else torch.uint8)
    scales = torch.empty(outputs, 1)
    for rows in row_blocks(outputs, inputs):
        block = quantize(weight[rows], dtype)
        values[rows], scales[rows] = block.values, block.scales
    return QuantizedWeight(values, scales, group_size=inputs)
