"""Norms, the gated activation and the sigmoid gate, each in one kernel that works by rows."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from stage.kernels import reference
from stage.kernels.base import GATE_CURVES, Branch, LinearKind
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.primitives.jit import (
    Array,
    Handle,
    Pointer,
    handle,
    helper,
    inline,
    optional_array,
)
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import address, unpack, widen
from stage.kernels.cpu.primitives.softmax import gated, sigmoid_times
from stage.kernels.cpu.primitives.vector import WIDE, keep, load, store, total

_TASK_ROWS = 8  # fewer are not worth another thread


def row_tasks(rows: int) -> int:
    return -(-rows // _TASK_ROWS)


@inline
def rows_of(task: int, rows: int) -> range:
    return range(task * _TASK_ROWS, min(rows, (task + 1) * _TASK_ROWS))


class Norm:
    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> None:
        self._weight = weight.numpy()
        self._bias = optional_array(bias)
        self._eps = eps
        self._dtype = dtype

    def __call__(self, x: Tensor, add: Branch | None = None) -> Tensor:
        out = torch.empty_like(x, dtype=self._dtype)
        output, norm, is_post_norm = add or (None, None, False)
        assert norm is None or isinstance(norm, Norm)
        added = None if output is None else handle(output)
        branch = added, *((norm._weight, norm._eps) if norm else (None, 0.0)), is_post_norm
        own = self._weight, self._bias, self._eps
        launch(_norm, row_tasks(x.shape[0]), handle(out), handle(x), *own, *branch)
        return out


def act_and_mul(gate_up: Tensor, kind: LinearKind) -> Tensor:
    rows, width = gate_up.shape
    out = torch.empty(rows, width // 2, dtype=gate_up.dtype)
    launch(_act_and_mul, row_tasks(rows), handle(out), handle(gate_up), GATE_CURVES[kind])
    return out


def activate(x: Tensor, kind: LinearKind) -> Tensor:
    return act_and_mul(x, kind) if kind.is_gated else reference.activate(x, kind).to(x.dtype)


def sigmoid_gate(x: Tensor, logits: Tensor) -> Tensor:
    out = torch.empty_like(x)
    launch(_sigmoid_gate, row_tasks(x.shape[0]), handle(out), handle(x), handle(logits))
    return out


@kernel
def _sigmoid_gate(thread: Thread, out_handle: Handle, x_handle: Handle, in_handle: Handle) -> None:
    out, x, logits = unpack(out_handle), unpack(x_handle), unpack(in_handle)
    rows, width = out.shape
    for task in claim_tasks(thread):
        for row in rows_of(task, rows):
            own = address(logits, (row,))
            for at in range(0, width, WIDE):
                if logits.shape[1] == 1:
                    logit = load(own, 0, 0, WIDE) + widen(own[0])
                else:
                    logit = load(own, at, width, WIDE)
                value = load(address(x, (row,)), at, width, WIDE)
                store(address(out, (row,)), at, width, sigmoid_times(value, logit))


@kernel
def _norm(
    thread: Thread,
    out_handle: Handle,
    in_handle: Handle,
    weight: Array,
    bias: Array,
    eps: float,
    branch: Any,
    branch_weight: Any,
    branch_eps: float,
    is_post_norm: bool,
) -> None:
    out, x, width = unpack(out_handle), unpack(in_handle), len(weight)
    for task in claim_tasks(thread):
        for row in rows_of(task, len(x)):
            state = address(x, (row,))
            if branch is not None:
                output, own = address(unpack(branch), (row,)), address(branch_weight, (0,))
                _add_branch(state, output, own, width, branch_eps, is_post_norm)
            if len(bias):
                _layer_norm(address(out, (row,)), state, weight, bias, eps)
            else:
                normalise(address(out, (row,)), state, address(weight, (0,)), width, eps)


@inline
def _layer_norm(out: Pointer, x: Pointer, weight: Array, bias: Array, eps: float) -> None:
    width, sums, squares = len(weight), load(x, 0, 0, WIDE), load(x, 0, 0, WIDE)
    for at in range(0, width, WIDE):
        sums = sums + load(x, at, width, WIDE)
    mean = float32(total(sums) / width)
    for at in range(0, width, WIDE):
        centred = keep(load(x, at, width, WIDE) - mean, 0, width - at, float32(0))
        squares = squares + centred * centred
    scale = float32(1 / np.sqrt(total(squares) / width + eps))
    for at in range(0, width, WIDE):
        scaled = (load(x, at, width, WIDE) - mean) * load(address(weight, (0,)), at, width, WIDE)
        store(out, at, width, scaled * scale + load(address(bias, (0,)), at, width, WIDE))


@inline
def _add_branch(
    x: Pointer, output: Pointer, weight: Any, width: int, eps: float, is_post: bool
) -> None:
    """The branch's norm writes to the branch's row, which rounds it to the activations' type."""
    if weight is not None:
        if is_post:
            _add(x, output, width)
            normalise(output, x, weight, width, eps)
            for i in range(width):
                x[i] = 0
        else:
            normalise(output, output, weight, width, eps)
    _add(x, output, width)


@inline
def _add(x: Pointer, added: Pointer, width: int) -> None:
    for at in range(0, width, WIDE):
        store(x, at, width, load(x, at, width, WIDE) + load(added, at, width, WIDE))


@helper
def normalise(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    squares = load(x, 0, 0, WIDE)
    for at in range(0, width, WIDE):
        squares = squares + load(x, at, width, WIDE) * load(x, at, width, WIDE)
    scale = float32(1 / np.sqrt(total(squares) / width + eps))
    for at in range(0, width, WIDE):
        store(out, at, width, load(x, at, width, WIDE) * scale * load(weight, at, width, WIDE))


@kernel
def _act_and_mul(thread: Thread, out_handle: Handle, in_handle: Handle, curve: Any) -> None:
    out, gate_up = unpack(out_handle), unpack(in_handle)
    rows, width = out.shape
    for task in claim_tasks(thread):
        for row in rows_of(task, rows):
            target, gates = address(out, (row,)), address(gate_up, (row,))
            for at in range(0, width, WIDE):
                gate, up = load(gates, at, width, WIDE), load(gates, width + at, 2 * width, WIDE)
                store(target, at, width, gated(target, gate, up, curve))
