"""Conversions between floats and the bits of integers, FP8 or FP4.

They are mostly made of bit operations and 16-bit arithmetic, which takes two values at a time. A
GPU's instructions for converting integers have a fraction of the rate of its other arithmetic.
"""

import triton.language as tl
from triton.language import target_info

from stage.kernels.gpu.jit import INFINITY, helper
from stage.kernels.quantization import EIGHT_BIT_TYPES, LARGEST

LARGEST_INT8, LARGEST_FP8 = (
    tl.constexpr(LARGEST[EIGHT_BIT_TYPES[name]]) for name in ("int8", "fp8")
)
INTEGER_DIVISOR = tl.constexpr(512.0)  # which `widen_integers` leaves for a scale to undo


@helper
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return a * b + c in 16 bits, two at a time. The compiler often fails to pair them itself."""
    PAIR: tl.constexpr = "bf16x2" if a.dtype.is_bf16() else "f16x2"
    operands = a, b.to(a.dtype), c.to(a.dtype)
    return tl.inline_asm_elementwise(
        f"fma.rn.{PAIR} $0, $1, $2, $3;", "=r,r,r,r", operands, a.dtype, is_pure=True, pack=2
    )


@helper
def widen_integers(unsigned: tl.tensor, offsets: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return integers below 256 over `INTEGER_DIVISOR`, plus offsets, in bfloat16 or else float16.

    Their bits, read as a 16-bit float, are that multiple of the smallest subnormal. So one exact
    multiply-add converts them.
    """
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    FACTOR: tl.constexpr = (2.0**133 if DTYPE.is_bf16() else 2.0**24) / INTEGER_DIVISOR
    tiny = unsigned.to(tl.int16).to(HALF, bitcast=True)
    return multiply_add(tiny, tl.full(tiny.shape, FACTOR, HALF), offsets)


@helper
def widen_fp8(stored: tl.tensor) -> tl.tensor:
    """Return the exact float16 of each byte of FP8. A NaN may become a number."""
    if target_info.cuda_capability_geq(8, 9):
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # As the upper bits of a float16, even a subnormal is right but for the exponent's bias.
        half = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = half.to(tl.float16, bitcast=True) * 256
    return values


@helper
def place_fp4(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Move the FP4 in bits 4 to 7 of each half to where a 16-bit float has its fields."""
    return (words & 0x00800080) << 8 | (words & 0x00700070) << (2 if DTYPE.is_bf16() else 5)


@helper
def widen_fp4(placed: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the exact bfloat16 or else float16 of halves from `place_fp4`, by mending the bias."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    factors = tl.full(placed.shape, 2.0**126 if DTYPE.is_bf16() else 2.0**14, HALF)
    return multiply_add(placed.to(HALF, bitcast=True), factors, tl.full((1, 1), 0, tl.float32))


@helper
def to_type(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert by way of float32, since going straight from float16 to bfloat16 is slower."""
    if values.dtype != DTYPE:
        values = values.to(tl.float32).to(DTYPE)
    return values


@helper
def widen_kv(
    stored: tl.tensor, scales: tl.tensor, IS_FP8: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Return the bytes of int8 or FP8 as 16-bit floats, and the scales that then go with them."""
    if IS_FP8:
        values = widen_fp8(stored)
    else:
        values = widen_integers(
            stored ^ 128, tl.full((1, 1), -128 / INTEGER_DIVISOR, tl.float32), DTYPE
        )
        scales *= INTEGER_DIVISOR
    return values, scales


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
    if not IS_FP8:
        stored = _nearest_multiple(scaled, 1)
    elif target_info.cuda_capability_geq(8, 9):
        stored = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size, sign = tl.abs(scaled), (scaled.to(tl.int32, bitcast=True) >> 24) & 128
        bits = size.to(tl.int32, bitcast=True)
        # Drop 20 bits of the mantissa, with a tie to even, and change the exponent's bias to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        stored = tl.where(size < 2**-6, _nearest_multiple(size, 2**-9), normal) | sign
    return stored.to(tl.uint8), scales


@helper
def _nearest_multiple(x: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Return the number of steps in the lowest byte. The sum's last bit is worth one step."""
    return (x + 1.5 * 2**23 * STEP).to(tl.int32, bitcast=True)
