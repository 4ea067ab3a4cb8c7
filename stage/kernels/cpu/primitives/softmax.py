"""The steps of a softmax, written so that loops over them vectorise."""

from typing import Any

import numpy as np
from numpy import float32, int32

from stage.kernels.cpu.primitives.jit import Array, helper, scalar
from stage.kernels.cpu.primitives.simd import from_bits, is_bfloat16, narrow, to_bits

_LOG2_E = float32(np.log2(np.e))
_LN2_HIGH = float32(355 / 512)  # few enough bits that its products with exponents are exact
_LN2_LOW = float32(np.log(2) - 355 / 512)
_ROUNDER = float32(1.5 * 2**23)  # adding this leaves the nearest integer in the low bits
_BIASED_ROUNDER = _ROUNDER + float32(127)  # this also adds the bias of a float32's exponent
_UNDERFLOW = float32(-87)


@scalar
def exp(x: Any) -> Any:
    """Return e^x for x <= 0, within two units in the last place."""
    rounded = x * _LOG2_E + _ROUNDER
    exponent = rounded - _ROUNDER
    rest = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = float32(1 / 5040) * rest + float32(1 / 720)
    series = (series * rest + float32(1 / 120)) * rest + float32(1 / 24)
    series = (series * rest + float32(1 / 6)) * rest + float32(1 / 2)
    series = (series * rest + float32(1)) * rest + float32(1)
    power = from_bits(int32((to_bits(rounded) + 127) << 23))
    return float32(0) if x < _UNDERFLOW else series * power


@scalar
def rough_exp2(x: Any) -> Any:
    """Return 2^x for x <= 0, within a twentieth of bfloat16's rounding, at half `exp`'s cost."""
    x = float32(-127) if x < float32(-127) else x
    rounded = x + _BIASED_ROUNDER
    rest = x - (rounded - _BIASED_ROUNDER)
    series = (float32(0.05500893) * rest + float32(0.24221096)) * rest + float32(0.69328293)
    return (series * rest + float32(1)) * from_bits(int32(to_bits(rounded) << 23))


@scalar
def exp_for(out: Array, x: Any) -> Any:
    """Return e^x for x <= 0, only as precisely as the element type of `out` needs."""
    return rough_exp2(x * _LOG2_E) if is_bfloat16(out) else exp(x)


@scalar
def _sortable(bits: Any) -> Any:
    """Map a float's bits to an integer of the same order, or back."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@helper
def row_max(row: Array) -> Any:
    """Return the largest element. Integer comparisons vectorise where those of floats do not."""
    best = int32(-(2**31))
    for i in range(len(row)):
        best = max(best, _sortable(to_bits(row[i])))
    return from_bits(_sortable(best))


@helper
def exponentiate(out: Array, row: Array, scale: Any) -> Any:
    """Write the unnormalised softmax of `scale` times the row to `out`, and return its sum."""
    maximum, total = row_max(row), float32(0)
    for i in range(len(row)):
        weight = exp_for(out, (row[i] - maximum) * scale)
        out[i] = narrow(weight, out)
        total += weight
    return total
