"""Exponentials of a float32 or of a vector, and what is made of them."""

from typing import Any

import numpy as np
from numpy import float32, int32

from stage.kernels.base import GATE_CURVES, LinearKind
from stage.kernels.cpu.primitives.jit import Array, Pointer, helper, inline
from stage.kernels.cpu.primitives.simd import ROUNDER, from_bits, is_bfloat16, to_bits
from stage.kernels.cpu.primitives.vector import Vector, as_exponent, at_least, at_most

Curve = tuple[float, float, float]  # one of `GATE_CURVES`, or one of the next three
NO_CURVE, SQUARED_RELU, GELU = (0.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 2.0, 0.0)
_GELU_CURVE = GATE_CURVES[LinearKind.GELU_GATED]

LOG2_E = float32(np.log2(np.e))
_LN2_HIGH = float32(355 / 512)  # few enough bits that its products with exponents are exact
_LN2_LOW = float32(np.log(2) - 355 / 512)
_BIASED_ROUNDER = ROUNDER + float32(127)  # this also adds the bias of a float32's exponent
_UNDERFLOW, _OVERFLOW = float32(-88), float32(115)  # for e^x, and for 2^x


@inline
def exp(x: Any) -> Any:
    """Return e^x for x <= 80, within two units in the last place."""
    x = at_least(x, _UNDERFLOW)
    rounded = x * LOG2_E + _BIASED_ROUNDER
    exponent = rounded - _BIASED_ROUNDER
    rest = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = float32(1 / 5040) * rest + float32(1 / 720)
    series = (series * rest + float32(1 / 120)) * rest + float32(1 / 24)
    series = (series * rest + float32(1 / 6)) * rest + float32(1 / 2)
    series = (series * rest + float32(1)) * rest + float32(1)
    return series * as_exponent(rounded)


@inline
def exp2(x: Any) -> Any:
    """Return 2^x for x <= 127, within two units in the last place, and sooner than `exp`."""
    power, rest = _split(x)
    series = (float32(0.00132647271) * rest + float32(0.00967151382)) * rest + float32(0.0555073375)
    series = (series * rest + float32(0.240222421)) * rest + float32(0.693146978)
    return (series * rest + float32(1)) * power


@inline
def rough_exp2(x: Any) -> Any:
    """Return 2^x for x <= 127, within a twentieth of bfloat16's rounding."""
    power, rest = _split(x)
    series = (float32(0.05500893) * rest + float32(0.24221096)) * rest + float32(0.69328293)
    return (series * rest + float32(1)) * power


@inline
def _split(x: Any) -> tuple[Any, Any]:
    """Return 2^n and x - n, for the integer n that is nearest to x."""
    x = at_least(x, float32(-127))
    rounded = x + _BIASED_ROUNDER
    return as_exponent(rounded), x - (rounded - _BIASED_ROUNDER)


@inline
def exp2_for(out: Array | Pointer, x: Any) -> Any:
    """Return 2^x for x <= 127, only as precisely as the element type of `out` needs."""
    return rough_exp2(x) if is_bfloat16(out) else exp2(x)


@inline
def gated(out: Pointer, gate: Vector, up: Vector, curve: Curve) -> Vector:
    """Return activation(gate) * up, for one of `GATE_CURVES`."""
    if curve[2]:
        limit = float32(curve[2])
        gate, up = at_most(gate, limit), at_least(at_most(up, limit), -limit) + float32(1)
    return _along(out, gate, curve) * up


@inline
def activated(out: Pointer, x: Vector, curve: Curve) -> Vector:
    """Apply `SQUARED_RELU` or `GELU`."""
    return _along(out, x, _GELU_CURVE) if curve[1] == GELU[1] else at_least(x, 0) * at_least(x, 0)


@inline
def _along(out: Pointer, x: Vector, curve: Curve) -> Vector:
    exponent = x * (float32(-curve[0] * LOG2_E) - float32(curve[1] * LOG2_E) * x * x)
    return x / (float32(1) + exp2_for(out, at_most(exponent, _OVERFLOW)))


@inline
def sigmoid_times(x: Vector, logit: Any) -> Vector:
    return x / (float32(1) + exp2(at_most(logit * -LOG2_E, _OVERFLOW)))


@inline
def silu(x: Vector) -> Vector:
    return sigmoid_times(x, x)


@inline
def sortable(bits: Any) -> Any:
    """Map a float's bits to an integer of the same order, or back."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@helper
def row_max(row: Array) -> Any:
    """Return the largest element. Integer comparisons vectorise where those of floats do not."""
    best = int32(-(2**31))
    for i in range(len(row)):
        best = max(best, sortable(to_bits(row[i])))
    return from_bits(sortable(best))
