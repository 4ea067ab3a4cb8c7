"""The primitives that kernels need and numba lacks: narrow types, bit casts and addresses.

They are written in LLVM's portable types, which become AVX2, AVX-512 or NEON.
"""

# mypy: disallow-untyped-decorators=False
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from stage.kernels.cpu.primitives.jit import FEATURES, Array, Handle, helper
from stage.kernels.quantization import FP8, LARGEST


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


CACHE_LINE = 64
HAS_BFLOAT16 = "avx512bf16" in FEATURES
BF16, F16, F32 = _BFloatType(), ir.HalfType(), ir.FloatType()
I8, I16, I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)

# What an array of each of numba's integer types holds.
BFLOAT16, FLOAT16, E4M3, INT8 = types.int16, types.uint16, types.uint8, types.int8
BYTES, NIBBLES = types.int64, types.uint64  # packed unsigned integers of 8 and of 4 bits
E2M1, E8M0 = types.float64, types.int8  # packed FP4, and the meaning of int8 as a scale
INT8_WORDS, INT16_WORDS = types.int32, types.uint32  # four signed integers in each, or two

STORED_AS = {types.float32: F32, E4M3: I8, INT8: I8, INT8_WORDS: I8}  # and the others as `I16`
DEFAULT_ZEROS = {BYTES: 128, NIBBLES: 8}
_LARGEST = {E4M3: LARGEST[FP8], INT8: LARGEST[torch.int8], INT8_WORDS: 127, INT16_WORDS: 32767}
ROUNDER = np.float32(1.5 * 2**23)  # adding this leaves the nearest integer in the low bits


@intrinsic
def widen(_: Any, element: Any) -> Any:
    """`widen(x[i])` converts an element of a 16-bit or 32-bit float type to float32."""
    return types.float32(element), lambda _c, b, _s, args: emit_widen(b, args[0], element)


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
    """`narrow(value, x)` rounds a float32 to the element type of `x`."""
    signature = like.dtype(types.float32, like)
    return signature, lambda _c, b, _s, args: emit_narrow(b, args[0], like.dtype)


@intrinsic
def is_bfloat16(_: Any, x: Any) -> Any:
    """Return whether the array holds bfloat16, as a compile-time constant."""
    return types.boolean(x), lambda c, *_: c.get_constant(types.boolean, x.dtype == BFLOAT16)


@intrinsic
def is_int8(_: Any, x: Any) -> Any:
    """Return whether the array holds int8, as a compile-time constant."""
    return types.boolean(x), lambda c, *_: c.get_constant(types.boolean, x.dtype == INT8)


@intrinsic
def is_fp4(_: Any, x: Any) -> Any:
    """Return whether the array holds FP4, as a compile-time constant."""
    return types.boolean(x), lambda c, *_: c.get_constant(types.boolean, x.dtype == E2M1)


@intrinsic
def largest_value(_: Any, x: Any) -> Any:
    """Return the magnitude to which values are scaled in this array, or 0 if it needs no scale."""
    return types.float32(x), lambda *_: F32(_LARGEST.get(x.dtype, 0))


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _c, b, _s, args: b.bitcast(args[0], I32)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _c, b, _s, args: b.bitcast(args[0], F32)


@intrinsic
def address(_: Any, x: Any, index: Any) -> Any:
    """`address(x, (i, j, ...))` returns a pointer to that element, which may lie past the end.

    Indices that are left out are 0, and the address of None is None. Unlike a slice, an address
    costs no reference count, and it does not keep `x` alive: numba frees an array after the last
    use of its name. So take the address of a kernel's own array inside the loop that uses it.
    """
    if x == types.none:
        return x(x, index), lambda context, *_: context.get_dummy_value()

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        view = context.make_array(x)(context, builder, args[0])
        indices = cgutils.unpack_tuple(builder, args[1])
        indices += [context.get_constant(types.intp, 0)] * (x.ndim - len(indices))
        return cgutils.get_item_pointer(context, builder, x, view, indices)

    return types.CPointer(x.dtype)(x, types.UniTuple(types.intp, len(index))), generate


@intrinsic
def pointer(_: Any, location: Any, element: Any) -> Any:
    """Return a pointer to elements of the same type as `element`, at an integer address."""
    kind = types.CPointer(element)
    signature = kind(location, element)
    return signature, lambda c, b, _s, args: b.inttoptr(args[0], c.get_value_type(kind))


@intrinsic
def location(_: Any, target: Any) -> Any:
    """Return a pointer's address as an integer."""
    return types.intp(target), lambda c, b, _s, args: b.ptrtoint(args[0], cgutils.intp_t)


@intrinsic
def prefetch(_: Any, target: Any) -> Any:
    return types.void(target), lambda _c, b, _s, args: emit_prefetch(b, args[0])


@helper
def unpack(matrix: Handle) -> Any:
    """Return the array that a `jit.handle` describes."""
    start, rows, columns, element = matrix
    return carray(pointer(start, element), (rows, columns))


@helper
def aligned(rows: int, columns: int, dtype: Any) -> Array:
    """Allocate a matrix that starts on a cache line, so that no vector straddles two."""
    buffer = np.empty(rows * columns + CACHE_LINE, dtype)
    first = -np.intp(buffer.ctypes.data) % CACHE_LINE // buffer.itemsize
    return buffer[first : first + rows * columns].reshape(rows, columns)


def emit_widen(builder: Any, value: Any, element: Any) -> Any:
    f16, f32, i32 = (shaped(kind, value) for kind in (F16, F32, I32))
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, i32), i32(16)), f32)
    if element == FLOAT16:
        return builder.fpext(builder.bitcast(value, f16), f32)
    return value if element == types.float32 else builder.sitofp(value, f32)


def emit_narrow(builder: Any, value: Any, element: Any) -> Any:
    """Round to the nearest, with ties to even. A scaled type's values must be within its range."""
    f16, f32, i8, i16, i32 = (shaped(kind, value) for kind in (F16, F32, I8, I16, I32))

    def without_low_bits(bits: Any, count: int) -> Any:
        odd = builder.and_(builder.lshr(bits, i32(count)), i32(1))
        half = builder.add(odd, i32(2 ** (count - 1) - 1))
        return builder.lshr(builder.add(bits, half), i32(count))

    def nearest_integer(x: Any) -> Any:
        return builder.bitcast(builder.fadd(x, f32(float(ROUNDER))), i32)

    if element == BFLOAT16 and HAS_BFLOAT16:
        return builder.bitcast(builder.fptrunc(value, shaped(BF16, value)), i16)
    if element == BFLOAT16:
        is_nan = builder.fcmp_unordered("uno", value, value)
        rounded = without_low_bits(builder.bitcast(value, i32), 16)
        return builder.trunc(builder.select(is_nan, i32(0x7FC0), rounded), i16)
    if element == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, f16), i16)
    if element == E4M3:  # Its exponent's bias is 120 less than float32's, and its least step 2^-9.
        bits = builder.bitcast(value, i32)
        size = builder.and_(bits, i32(0x7FFFFFFF))
        normal = builder.sub(without_low_bits(size, 20), i32(120 << 3))
        subnormal = nearest_integer(builder.fmul(builder.bitcast(size, f32), f32(2.0**9)))
        code = builder.select(builder.icmp_signed("<", size, i32(121 << 23)), subnormal, normal)
        sign = builder.and_(builder.lshr(bits, i32(24)), i32(0x80))
        return builder.trunc(builder.or_(code, sign), i8)
    if element in _LARGEST:
        stored = shaped(STORED_AS.get(element, I16), value)
        return builder.trunc(nearest_integer(value), stored)
    return value


def emit_prefetch(builder: Any, target: Any) -> None:
    read, keep_in_l2, data = I32(0), I32(2), I32(1)
    arguments = [builder.bitcast(target, I8.as_pointer()), read, keep_in_l2, data]
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)


def emit_call(builder: Any, name: str, result: Any, arguments: list[Any], **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def emit_splat(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
    return emit_lanes(builder, first, [0] * count)


def emit_lanes(builder: Any, vector: Any, lanes: Any, other: Any = None) -> Any:
    """Select lanes of a vector by their numbers. Those of `other` follow its own."""
    mask = ir.VectorType(I32, len(lanes))(list(lanes))
    return builder.shuffle_vector(vector, vector if other is None else other, mask)


def shaped(element: Any, like: Any) -> Any:
    is_vector = isinstance(like.type, ir.VectorType)
    return ir.VectorType(element, like.type.count) if is_vector else element
