"""The pieces of a softmax, written so that loops over them vectorise."""

from typing import Any

import numpy as np
from numpy import float32, int32

from stage.kernels.cpu.jit import Array, helper, scalar
from stage.kernels.cpu.simd import from_bits, to_bits

_LOG2_E = float32(np.log2(np.e))
_LN2_HIGH = float32(355 / 512)  # few enough bits that its products with exponents are exact
_LN2_LOW = float32(np.log(2) - 355 / 512)
_ROUNDER = float32(1.5 * 2**23)  # a sum with this has the nearest integer in its low bits
_UNDERFLOW = float32(-87)


@scalar
def exp(x: Any) -> Any:
    """e^x for x <= 0, within two units in the last place."""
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
def _sortable(bits: Any) -> Any:
    """Map a float's bits to an integer of the same order, or back."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@helper
def peak(row: Array) -> Any:
    """The largest element. Integer comparisons vectorise where those of floats do not."""
    best = int32(-(2**31))
    for i in range(len(row)):
        best = max(best, _sortable(to_bits(row[i])))
    return from_bits(_sortable(best))


@helper
def exponentiate(row: Array, top: Any) -> Any:
    """Replace each x with e^(x - top), and return their sum."""
    total = float32(0)
    for i in range(len(row)):
        weight = exp(row[i] - top)
        row[i] = weight
        total += weight
    return total
