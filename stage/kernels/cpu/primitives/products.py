"""The instructions of a tile's innermost loop, for each pair of operand types.

A *word* is 32 bits of the left operand: one float32, two bfloat16 or int16, or four int8. One load
of the right operand is widened into one or more vectors that have a matching word for each column.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from stage.kernels.cpu.primitives import simd
from stage.kernels.cpu.primitives.jit import FEATURES
from stage.kernels.cpu.primitives.simd import (
    BF16,
    BFLOAT16,
    E2M1,
    E4M3,
    F32,
    FLOAT16,
    HAS_BFLOAT16,
    I8,
    I16,
    I32,
    INT8_WORDS,
    INT16_WORDS,
    NIBBLES,
    emit_call,
    emit_lanes,
)
from stage.kernels.quantization import FP4_VALUES, FP8

LANES = 16
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
E4M3_GAIN = 256.0  # FP8 is widened through float16, whose exponent has a larger bias
# The dtypes of the tensors that hold `INT8_WORDS` and `INT16_WORDS`, and the inputs in each word.
FOUR_INT8, TWO_INT16 = torch.int32, torch.uint32
INPUTS_PER_WORD = {FOUR_INT8: 4, TWO_INT16: 2}

_HALVES, _SHORTS = ir.VectorType(I16, LANES), ir.VectorType(I16, 2 * LANES)
_BYTES = ir.VectorType(I8, 4 * LANES)
_DOUBLED_FP4 = [int(2 * value) for value in FP4_VALUES]


def left_type(dtype: torch.dtype, right: torch.dtype) -> torch.dtype:
    """Return the type in which activations of `dtype` multiply a right operand of that type.

    On a CPU that has them, dot products of bfloat16 and of int16 are twice as fast as float32's,
    and those of int8 four times. Only bfloat16 is coarse enough to be rounded to int8.
    """
    if not right.is_floating_point:
        is_weight = right == torch.uint8  # The queries of int8 KV would lose too much.
        is_coarse = dtype == torch.bfloat16 and is_weight
        return FOUR_INT8 if is_coarse and "avx512vnni" in FEATURES else TWO_INT16
    is_native = dtype == torch.bfloat16 and right in (dtype, FP8) and HAS_BFLOAT16
    return dtype if is_native else torch.float32


def interleaved(right: torch.dtype, left: torch.dtype | None = None) -> int:
    """Return how many elements of a right operand's column lie side by side."""
    return 4 if left == FOUR_INT8 else 1 if right in (torch.float32, torch.float16) else 2


def loaded_type(left: Any, right: Any) -> Any:
    """Return the type of one load of the right operand, which serves `LANES` columns."""
    if right == types.float32:
        return FLOATS
    return WORDS if right in (BFLOAT16, E2M1) or left == INT8_WORDS else _HALVES


def emit_parts(builder: Any, loaded: Any, left: Any, right: Any) -> list[Any]:
    """Widen one load into the vectors that multiply consecutive words of the left operand."""
    if right == E2M1:
        nibbles = _integer_parts(builder, loaded, INT8_WORDS, NIBBLES)
        return [part for codes in nibbles for part in _fp4_parts(builder, codes)]
    if left in (INT8_WORDS, INT16_WORDS):
        return _integer_parts(builder, loaded, left, right)
    if right in (types.float32, FLOAT16):
        return [simd.emit_widen(builder, loaded, right)]
    if right == BFLOAT16 and left == BFLOAT16:
        return [loaded]
    if right == BFLOAT16:
        return [builder.shl(loaded, WORDS(16)), builder.and_(loaded, WORDS(-1 << 16))]
    assert right == E4M3
    high_bytes = builder.shl(loaded, _HALVES(8)), loaded
    halves = [builder.and_(builder.ashr(x, _HALVES(1)), _HALVES(-0x4080)) for x in high_bytes]
    even, odd = (builder.bitcast(simd.emit_widen(builder, x, FLOAT16), WORDS) for x in halves)
    return [builder.or_(builder.lshr(even, WORDS(16)), odd)] if left == BFLOAT16 else [even, odd]


def _integer_parts(builder: Any, loaded: Any, left: Any, right: Any) -> list[Any]:
    if left == INT16_WORDS:
        extend = builder.sext if right == simd.INT8 else builder.zext
        loaded = extend(builder.bitcast(loaded, ir.VectorType(I8, 2 * LANES)), _SHORTS)
    if right != NIBBLES:
        return [loaded]
    low_bits = loaded.type(0x0F0F0F0F if left == INT8_WORDS else 0x0F)
    return [builder.and_(x, low_bits) for x in (loaded, builder.lshr(loaded, loaded.type(4)))]


def _fp4_parts(builder: Any, codes: Any) -> list[Any]:
    """Return twice the values of the even bytes' codes and those of the odd ones, in int16."""
    codes, eight = builder.bitcast(codes, _BYTES), _SHORTS(8)
    if "avx2" in FEATURES:
        values = _emit_x86(builder, ("pshuf.b", "pshuf.b"), I8, _BYTES(4 * _DOUBLED_FP4), codes)
        names = "pmaddubs.w", "pmadd.ub.sw"  # which extends a sign in one instruction
        even = _emit_x86(builder, names, I16, _BYTES(2 * LANES * [1, 0]), values)
    else:
        values = sizes = builder.and_(codes, _BYTES(7))
        for code in 5, 6, 7:
            is_code = builder.icmp_signed("==", sizes, _BYTES(code))
            values = builder.select(is_code, _BYTES(_DOUBLED_FP4[code]), values)
        values = builder.select(builder.icmp_signed(">", codes, sizes), builder.neg(values), values)
        even = builder.ashr(builder.shl(builder.bitcast(values, _SHORTS), eight), eight)
    return [even, builder.ashr(builder.bitcast(values, _SHORTS), eight)]


def emit_add_product(builder: Any, total: Any, part: Any, words: Any, left: Any) -> Any:
    """Add to each lane of `total` the dot product of its word of `part` and of `words`."""

    def operands(kind: Any) -> list[Any]:
        return [builder.bitcast(each, kind) for each in (part, words)]

    if left == types.float32:
        return emit_fma(builder, *operands(FLOATS), total)
    if left == BFLOAT16:
        pairs = operands(ir.VectorType(BF16, 2 * LANES))
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, [total, *pairs])
    if "avx512vnni" in FEATURES:
        name = "vpdpbusd" if left == INT8_WORDS else "vpdpwssd"
        return emit_call(builder, f"llvm.x86.avx512.{name}.512", WORDS, [total, *operands(WORDS)])
    return builder.add(total, _multiply_pairs(builder, *operands(_SHORTS)))


def emit_fma(builder: Any, *operands: Any) -> Any:
    """Return the product of the first two operands plus the third."""
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, list(operands))


def _multiply_pairs(builder: Any, a: Any, b: Any) -> Any:
    if "avx2" in FEATURES:
        return _emit_x86(builder, ("pmaddw.d", "pmadd.wd"), I32, a, b)
    products = builder.mul(*(builder.sext(x, ir.VectorType(I32, 2 * LANES)) for x in (a, b)))
    return builder.add(*(emit_lanes(builder, products, range(i, 2 * LANES, 2)) for i in range(2)))


def _emit_x86(builder: Any, names: tuple[str, str], element: Any, a: Any, b: Any) -> Any:
    """Apply an instruction to 64 bytes, by its name in AVX-512 or else twice by that in AVX2."""
    count, given = 512 // element.width, a.type.count
    if "avx512bw" in FEATURES:
        name = f"llvm.x86.avx512.{names[0]}.512"
        return emit_call(builder, name, ir.VectorType(element, count), [a, b])
    half, name = ir.VectorType(element, count // 2), f"llvm.x86.avx2.{names[1]}"
    low, high = (
        emit_call(builder, name, half, [emit_lanes(builder, x, lanes) for x in (a, b)])
        for lanes in (range(given // 2), range(given // 2, given))
    )
    return emit_lanes(builder, low, range(count), high)
