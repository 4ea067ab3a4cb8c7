"""The small operations, each fused into one pass over a row."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from stage.kernels.cpu.jit import Array, Handle, handle, kernel
from stage.kernels.cpu.simd import narrow, unpack, widen
from stage.kernels.cpu.softmax import exp
from stage.kernels.cpu.tape import launch


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float, dtype: torch.dtype) -> None:
        self._weight = weight.to(torch.float32, copy=True).numpy()
        self._eps = eps
        self._dtype = dtype

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x, dtype=self._dtype)
        added = None if add is None else handle(add)
        launch(_norm, handle(out), handle(x), added, self._weight, self._eps)
        return out


def gated(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape
    out = torch.empty(rows, width // 2, dtype=gate_up.dtype)
    launch(_gated, handle(out), handle(gate_up))
    return out


@kernel
def _norm(result: Handle, given: Handle, add: Any, weight: Array, eps: float) -> None:
    out, x = unpack(result), unpack(given)
    rows, width = x.shape
    for row in prange(rows):
        squares = float32(0)
        for i in range(width):
            value = widen(x[row, i])
            if add is not None:
                value += widen(unpack(add)[row, i])
                x[row, i] = narrow(value, x)
            squares += value * value
        scale = float32(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            out[row, i] = narrow(widen(x[row, i]) * scale * weight[i], out)


@kernel
def _gated(result: Handle, given: Handle) -> None:
    out, gate_up = unpack(result), unpack(given)
    rows, width = out.shape
    for row in prange(rows):
        gates, ups = gate_up[row, :width], gate_up[row, width:]
        for i in range(width):
            gate = widen(gates[i])
            small = exp(-abs(gate))
            sigmoid = (small if gate < 0 else float32(1)) / (float32(1) + small)
            out[row, i] = narrow(gate * sigmoid * widen(ups[i]), out)
