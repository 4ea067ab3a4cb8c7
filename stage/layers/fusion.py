"""Joins weights so that one kernel multiplies by all of them, or else runs them one by one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from stage.kernels.base import Kernels, Linear, LinearKind
from stage.kernels.quantization import QuantizedWeight, Weight


def in_one_form(weights: Sequence[Weight]) -> list[Weight] | None:
    """Return equal weights that all have the same form, or None if there is no such form."""
    narrow = [each for each in weights if isinstance(each, QuantizedWeight)]
    if not narrow:
        return list(weights)
    forms = {(w.values.dtype, w.bits, w.group_size, w.is_fp4 and w.scales.dtype) for w in narrow}
    if len(narrow) < len(weights) or len(forms) > 1:
        return None
    scale_type = reduce(torch.promote_types, (each.scales.dtype for each in narrow))
    has_zeros = any(each.zeros is not None for each in narrow)
    has_order = any(each.input_order is not None for each in narrow)
    allows_fp8_inputs = all(each.allows_fp8_inputs for each in narrow)

    def completed(weight: QuantizedWeight) -> QuantizedWeight:
        zeros, order = weight.zeros, weight.input_order
        if has_zeros and zeros is None:
            zeros = torch.full_like(weight.scales, weight.default_zero, dtype=torch.uint8)
        if has_order and order is None:
            order = torch.arange(weight.shape[1], dtype=torch.int32)
        return replace(
            weight,
            scales=weight.scales.to(scale_type),
            zeros=zeros,
            input_order=order,
            allows_fp8_inputs=allows_fp8_inputs,
        )

    return list(map(completed, narrow))


def fused(parts: list[Weight]) -> list[Weight]:
    """Return one weight with all parts' outputs and their own scales, or else the parts."""
    if len(parts) == 1 or not (alike := in_one_form(parts)):
        return parts
    if plain := [part for part in alike if isinstance(part, Tensor)]:
        return [torch.cat(plain)]
    narrow = [part for part in alike if isinstance(part, QuantizedWeight)]
    orders = [part.input_order for part in narrow if part.input_order is not None]
    if not all(torch.equal(order, orders[0]) for order in orders):
        return parts
    values, scales = torch.cat([p.values for p in narrow]), torch.cat([p.scales for p in narrow])
    zeros, own = _joined([p.zeros for p in narrow]), _joined([p.row_scales for p in narrow])
    return [replace(narrow[0], values=values, scales=scales, zeros=zeros, row_scales=own)]


def _joined(tables: list[Tensor | None]) -> Tensor | None:
    present = [table for table in tables if table is not None]
    return torch.cat(present) if present else None


def build_linear(
    kernels: Kernels, parts: Sequence[Weight], bias: Tensor | None, kind: LinearKind
) -> Linear:
    """Build a layer from what `fused` returned. Parts stay narrow, and each gets its own matmul."""
    if len(parts) == 1:
        return kernels.linear(parts[0], bias, kind)
    biases = [None] * len(parts) if bias is None else bias.split(list(map(len, parts)))
    linears = [kernels.linear(*each, LinearKind.PLAIN) for each in zip(parts, biases, strict=True)]

    def linear(x: Tensor) -> Tensor:
        out = torch.cat([each(x) for each in linears], dim=1)
        return kernels.activate(out, kind) if kind.has_activation else out

    return linear
