"""RMS norm and the gated activation, each fused into one kernel that works row by row."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from stage.kernels.base import GATE_CURVES, Branch, LinearKind
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.primitives.jit import Array, Handle, handle, helper, kernel
from stage.kernels.cpu.primitives.simd import narrow, unpack, widen
from stage.kernels.cpu.primitives.softmax import exp_for


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float, dtype: torch.dtype) -> None:
        self._weight = weight.to(torch.float32, copy=True).numpy()
        self._eps = eps
        self._dtype = dtype

    def __call__(self, x: Tensor, add: Branch | None = None) -> Tensor:
        out = torch.empty_like(x, dtype=self._dtype)
        output, norm, is_post_norm = add or (None, None, False)
        assert norm is None or isinstance(norm, RmsNorm)
        added = None if output is None else handle(output)
        branch = added, *((norm._weight, norm._eps) if norm else (None, 0.0)), is_post_norm
        launch(_norm, handle(out), handle(x), self._weight, self._eps, *branch)
        return out


def act_and_mul(gate_up: Tensor, kind: LinearKind) -> Tensor:
    rows, width = gate_up.shape
    out = torch.empty(rows, width // 2, dtype=gate_up.dtype)
    launch(_act_and_mul, handle(out), handle(gate_up), *GATE_CURVES[kind])
    return out


@kernel
def _norm(
    out_handle: Handle,
    in_handle: Handle,
    weight: Array,
    eps: float,
    branch: Any,
    branch_weight: Any,
    branch_eps: float,
    is_post_norm: bool,
) -> None:
    out, x = unpack(out_handle), unpack(in_handle)
    for row in prange(len(x)):
        _add_branch(x[row], branch, row, branch_weight, branch_eps, is_post_norm)
        normalise(out[row], x[row], weight, eps)


@helper
def _add_branch(x: Array, branch: Any, row: int, weight: Any, eps: float, is_post: bool) -> None:
    """The branch's norm writes to the branch's row, which rounds it to the activations' type."""
    if branch is None:
        return
    output = unpack(branch)[row]
    if weight is not None:
        if is_post:
            _add(x, output)
            normalise(output, x, weight, eps)
            x[:] = 0
        else:
            normalise(output, output, weight, eps)
    _add(x, output)


@helper
def _add(x: Array, added: Array) -> None:
    for i in range(len(x)):
        x[i] = narrow(widen(x[i]) + widen(added[i]), x)


@helper
def normalise(out: Array, x: Array, weight: Array, eps: float) -> None:
    squares = float32(0)
    for i in range(len(x)):
        squares += widen(x[i]) * widen(x[i])
    scale = float32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = narrow(widen(x[i]) * scale * weight[i], out)


@kernel
def _act_and_mul(out_handle: Handle, in_handle: Handle, linear: float, cubic: float) -> None:
    out, gate_up = unpack(out_handle), unpack(in_handle)
    rows, width = out.shape
    for row in prange(rows):
        gates, ups = gate_up[row, :width], gate_up[row, width:]
        for i in range(width):
            gate = widen(gates[i])
            exp = exp_for(out, -abs(gate) * (float32(linear) + float32(cubic) * gate * gate))
            sigmoid = (exp if gate < 0 else float32(1)) / (float32(1) + exp)
            out[row, i] = narrow(gate * sigmoid * widen(ups[i]), out)
