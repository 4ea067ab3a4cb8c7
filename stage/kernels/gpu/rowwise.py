"""Norms, each fused with adding a branch to the residual, activations and the sigmoid gate."""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc

from stage.kernels.base import GATE_CURVES, Branch, LinearKind
from stage.kernels.gpu.jit import (
    BLOCK_ELEMENTS,
    LaunchContext,
    cdiv,
    helper,
    kernel,
    next_power_of_2,
)

MAX_PARTS = tl.constexpr(4)  # of a branch's output
WARPS = 8, 16  # the candidates

_GATED_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class Norm:
    context: LaunchContext
    weight: Tensor  # float32
    bias: Tensor | None  # which makes it a layer norm
    eps: float
    dtype: torch.dtype

    @property
    def operation(self) -> str:
        return f"{'norm' if self.bias is None else 'layer norm'} of width {len(self.weight)}"

    def __call__(self, x: Tensor, add: Branch | None = None) -> Tensor:
        output, norm, is_post_norm = add or (None, None, False)
        assert x.is_contiguous() and (output is None or output.is_contiguous())
        assert norm is None or isinstance(norm, Norm)
        rows, width = x.shape
        out, padded = torch.empty_like(x, dtype=self.dtype), next_power_of_2(width)
        block_rows = max(1, BLOCK_ELEMENTS // 2 // padded)
        _norm[(cdiv(rows, block_rows),)](
            *(out, x, self.weight, self.bias, self.eps, rows),
            *(output, 0 if output is None else output.numel() // x.numel()),
            *((norm.weight, norm.eps) if norm else (None, 0.0)),
            IS_POST_NORM=is_post_norm,
            WIDTH=width,
            PADDED=padded,
            BLOCK_ROWS=block_rows,
            HAS_PDL=self.context.has_pdl,
            num_warps=self.context.chosen(self.operation, WARPS),
        )
        return out


@kernel
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    branch: tl.tensor,
    num_parts: tl.tensor,
    branch_weight: tl.tensor,
    branch_eps: tl.tensor,
    IS_POST_NORM: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    HAS_PDL: tl.constexpr,
) -> None:
    if HAS_PDL:
        gdc.gdc_launch_dependents()
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    offsets, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + offsets, mask, 0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + offsets, mask, 0).to(tl.float32)
        for part in tl.static_range(1, MAX_PARTS):
            added += tl.load(branch + part * rows * WIDTH + offsets, mask & (part < num_parts), 0)
        if branch_weight is None:
            values += added
        elif IS_POST_NORM:
            summed = _normalise(values + added, branch_weight, branch_eps, column, WIDTH)
            values = summed.to(out.dtype.element_ty).to(tl.float32)
        else:
            added = _normalise(added, branch_weight, branch_eps, column, WIDTH)
            values += added.to(out.dtype.element_ty)
        tl.store(x + offsets, values, mask)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, axis=1)[:, None] / WIDTH, 0)
    values = _normalise(values, weight, eps, column, WIDTH)
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH, 0)
    tl.store(out + offsets, values, mask)


@helper
def _normalise(
    values: tl.tensor, weight: tl.tensor, eps: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + eps)[:, None]
    return values * scale * tl.load(weight + column, column < WIDTH, 0)


@helper
def gated(gate: tl.tensor, up: tl.tensor, CURVE: tl.constexpr) -> tl.tensor:
    """`CURVE` is the activation's entry in `GATE_CURVES`."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if CURVE[2] > 0:  # a minimum would pass over a NaN
        gate = tl.where(gate > CURVE[2], CURVE[2], gate)
        up = tl.where(up > CURVE[2], CURVE[2], tl.where(up < -CURVE[2], -CURVE[2], up)) + 1
    return gate / (1 + tl.exp(-gate * (CURVE[0] + CURVE[1] * gate * gate))) * up


def activate(x: Tensor, kind: LinearKind) -> Tensor:
    """Apply any activation that a matmul's kind has."""
    if kind.is_gated:
        return act_and_mul(x, kind)
    return _scaled(x, None, is_gelu=kind is LinearKind.GELU) if kind.has_activation else x


def sigmoid_gate(x: Tensor, logits: Tensor) -> Tensor:
    assert logits.is_contiguous()
    return _scaled(x, logits)


def _scaled(x: Tensor, logits: Tensor | None, is_gelu: bool = False) -> Tensor:
    assert x.is_contiguous()
    out, shared = torch.empty_like(x), 1 if logits is None else x.shape[1] // logits.shape[1]
    curve = GATE_CURVES[LinearKind.GELU_GATED] if is_gelu else None
    _scale[(cdiv(x.numel(), _GATED_BLOCK),)](out, x, logits, *x.shape, shared, curve, _GATED_BLOCK)
    return out


@kernel
def _scale(
    out: tl.tensor,
    x: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    SHARED: tl.constexpr,
    CURVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scale each element along a curve, by its ReLU, or by the sigmoid of a shared logit."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets // WIDTH < rows
    values = tl.load(x + offsets, mask).to(tl.float32)
    if CURVE is not None:
        values /= 1 + tl.exp(-values * (CURVE[0] + CURVE[1] * values * values))
    elif logits is None:
        values = tl.where(values < 0, 0, values * values)
    else:
        values /= 1 + tl.exp(-tl.load(logits + offsets // SHARED, mask).to(tl.float32))
    tl.store(out + offsets, values, mask)


def act_and_mul(gate_up: Tensor, kind: LinearKind) -> Tensor:
    assert gate_up.is_contiguous()
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (cdiv(rows * width, _GATED_BLOCK),)
    _act_and_mul[grid](out, gate_up, rows, width, GATE_CURVES[kind], _GATED_BLOCK)
    return out


@kernel
def _act_and_mul(
    out: tl.tensor,
    gate_up: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    CURVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = offsets // WIDTH
    gates, mask = gate_up + offsets + row * WIDTH, row < rows
    tl.store(out + offsets, gated(tl.load(gates, mask), tl.load(gates + WIDTH, mask), CURVE), mask)
