"""Matmuls with weights packed once, at load time.

Decoding is bound by the bytes of weights that it reads, so weights are never widened in memory.
oneDNN multiplies those that are stored in a type it computes in. The rest, such as a bfloat16
checkpoint on a CPU without bfloat16, are widened in registers, which loses nothing.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from stage.kernels.base import Linear
from stage.kernels.cpu.jit import Array, array, threaded_kernel
from stage.kernels.cpu.simd import LANES, ROWS, corner, multiply

_BLOCK_TILES = 8  # tiles of input that stay in cache while the weights stream past


def prepack(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    if dtype != torch.float32 or weight.itemsize > dtype.itemsize:
        weight = weight.to(dtype)
    bias = None if bias is None else bias.to(dtype, copy=True)
    if weight.dtype == dtype and onednn_computes(dtype):
        return OneDnnLinear(weight, bias)
    return WideningLinear(weight, bias)


def onednn_computes(dtype: torch.dtype) -> bool:
    """Whether this torch has oneDNN's private operators, and this CPU instructions for `dtype`."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    if not all(hasattr(torch.ops.mkldnn, name) for name in operators):
        return False
    return torch.backends.mkldnn.is_available() and is_native(dtype)


@cache
def is_native(dtype: torch.dtype) -> bool:
    """oneDNN also emulates 16-bit types, but more slowly than float32, so ask the CPU itself."""
    if dtype == torch.float32:
        return True
    if dtype == torch.bfloat16:
        features = {"avx512_bf16", "amx_bf16", "bf16"}
        usable = torch.ops.mkldnn._is_mkldnn_bf16_supported
    else:
        features = {"avx512_fp16", "amx_fp16"}
        usable = torch.ops.mkldnn._is_mkldnn_fp16_supported
    return bool(features.intersection(Path("/proc/cpuinfo").read_text().split()) and usable())


class OneDnnLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        self._bias = bias
        self._multiply: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, self._weight, self._bias, "none", [], "")


class WideningLinear:
    """Keeps the weight as panels of 16 outputs, [panels, in, 16], each read front to back."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._outputs, inputs = weight.shape
        padded = functional.pad(weight, (0, 0, 0, -self._outputs % LANES))
        panels = padded.view(-1, LANES, inputs).transpose(1, 2)
        if weight.dtype == torch.bfloat16:  # as pairs, which `multiply` widens faster
            panels = torch.stack(panels.chunk(2, dim=-1), dim=-1).flatten(2).view(torch.int32)
        self._panels = array(panels.contiguous())
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], len(self._panels) * LANES, dtype=x.dtype)
        _matmul(array(out), x.float().numpy(), self._panels)
        if self._outputs % LANES:
            out = out[:, : self._outputs].contiguous()
        return out if self._bias is None else out.add_(self._bias)


@threaded_kernel
def _matmul(out: Array, x: Array, panels: Array) -> None:
    rows, depth = x.shape
    tiles = -(-rows // ROWS)
    height = -(-rows // tiles)  # 8 rows are 4 + 4, since a tile of 2 leaves the CPU waiting
    for task in prange(-(-tiles // _BLOCK_TILES) * len(panels)):
        block, panel = divmod(np.intp(task), len(panels))
        weights = corner(panels, (panel, 0, 0))
        count = min(_BLOCK_TILES, tiles - block * _BLOCK_TILES)
        for tile in range(count):
            # Each tile fetches its share of the next panel, so that memory is never idle.
            address, stride = corner(panels, (panel + 1, tile * depth // count, 0))
            upcoming = address, stride // count
            row = (block * _BLOCK_TILES + tile) * height
            sums, inputs = corner(out, (row, panel * LANES)), corner(x, (row, 0))
            multiply(sums, inputs, weights, upcoming, min(height, rows - row), depth, False)
