"""Conversions between float32 and the bytes of int8 or FP8, made of bit operations.

Triton has no FP8 e4m3 below compute capability 8.9. And a GPU's instruction for converting an
integer has a fraction of the rate of its other arithmetic.
"""

import triton.language as tl

from stage.kernels.gpu.jit import INFINITY, helper
from stage.kernels.quantization import EIGHT_BIT_TYPES, LARGEST

LARGEST_INT8, LARGEST_FP8 = (
    tl.constexpr(LARGEST[EIGHT_BIT_TYPES[name]]) for name in ("int8", "fp8")
)


@helper
def biased(unsigned: tl.tensor) -> tl.tensor:
    """Return 2^23 plus each integer, as float32. The bias cancels in a difference of two."""
    return (unsigned.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@helper
def widen(stored: tl.tensor, IS_FP8: tl.constexpr) -> tl.tensor:
    """Return the exact float32 of each byte of int8 or FP8, except for FP8's NaN."""
    if IS_FP8:
        # As the upper bits of a float16, even a subnormal is right but for the exponent's bias.
        half = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = (half.to(tl.float16, bitcast=True) * 256).to(tl.float32)
    else:
        values = biased(stored ^ 128) - (2**23 + 128)
    return values


@helper
def quantize_rows(x: tl.tensor, IS_FP8: tl.constexpr) -> tl.tuple:
    """Return the bytes of float32 rows and a column of scales, as the reference rounds them.

    A row that is not finite gets zeros and an infinite scale, whose product is NaN.
    """
    LARGEST: tl.constexpr = LARGEST_FP8 if IS_FP8 else LARGEST_INT8
    # A maximum would pass over a NaN, and `/` may be two roundings off.
    sizes = tl.where(x == x, tl.abs(x), INFINITY)
    scales = tl.div_rn(tl.max(sizes, axis=1), LARGEST)[:, None]
    is_usable = (scales > 0) & (scales < INFINITY)
    scaled = tl.div_rn(tl.where(is_usable, x, 0), tl.where(is_usable, scales, 1))
    scaled = tl.minimum(tl.maximum(scaled, -LARGEST), LARGEST)  # a subnormal scale is coarse
    if IS_FP8:
        size, sign = tl.abs(scaled), (scaled.to(tl.int32, bitcast=True) >> 24) & 128
        bits = size.to(tl.int32, bitcast=True)
        # Drop 20 bits of the mantissa, with a tie to even, and change the exponent's bias to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        stored = tl.where(size < 2**-6, _nearest_multiple(size, 2**-9), normal) | sign
    else:
        stored = _nearest_multiple(scaled, 1)
    return stored.to(tl.uint8), scales


@helper
def _nearest_multiple(x: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Return the number of steps in the lowest byte. The sum's last bit is worth one step."""
    return (x + 1.5 * 2**23 * STEP).to(tl.int32, bitcast=True)
