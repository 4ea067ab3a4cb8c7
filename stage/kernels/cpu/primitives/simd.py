"""The primitives that kernels need and numba lacks: 16-bit floats, bit casts and addresses.

They are written in LLVM's portable types, which become AVX2, AVX-512 or NEON.
"""

# mypy: disallow-untyped-decorators=False
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from stage.kernels.cpu.primitives.jit import FEATURES, Array, Handle, scalar


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_CACHE_LINE = 64
HAS_BFLOAT16 = "avx512bf16" in FEATURES
BF16 = _BFloatType()
BFLOAT16, FLOAT16 = types.int16, types.uint16  # see `jit.array`
F16, F32, I16, I32 = ir.HalfType(), ir.FloatType(), ir.IntType(16), ir.IntType(32)


@intrinsic
def widen(_: Any, element: Any) -> Any:
    """`widen(x[i])` converts an element of any float type to float32."""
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
def to_bits(_: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _c, b, _s, args: b.bitcast(args[0], I32)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _c, b, _s, args: b.bitcast(args[0], F32)


@intrinsic
def address(_: Any, x: Any, index: Any) -> Any:
    """`address(x, (i, j, ...))` returns a pointer to that element, which may lie past the end.

    Unlike a slice, it costs no reference count, and it does not keep `x` alive.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        view = context.make_array(x)(context, builder, args[0])
        indices = cgutils.unpack_tuple(builder, args[1])
        return cgutils.get_item_pointer(context, builder, x, view, indices)

    return types.CPointer(x.dtype)(x, types.UniTuple(types.intp, x.ndim)), generate


@intrinsic
def _pointer(_: Any, location: Any, element: Any) -> Any:
    kind = types.CPointer(element)
    signature = kind(location, element)
    return signature, lambda c, b, _s, args: b.inttoptr(args[0], c.get_value_type(kind))


@scalar
def unpack(matrix: Handle) -> Any:
    """Return the array that a `jit.handle` describes."""
    location, rows, columns, element = matrix
    return carray(_pointer(location, element), (rows, columns))


@scalar
def aligned(count: int, dtype: Any) -> Array:
    """Allocate `count` or more elements, aligned so that no vector straddles two cache lines."""
    buffer = np.empty(count + _CACHE_LINE, dtype)
    return buffer[-np.intp(buffer.ctypes.data) % _CACHE_LINE // buffer.itemsize :]


def emit_widen(builder: Any, value: Any, element: Any) -> Any:
    f16, f32, i32 = (_shaped(kind, value) for kind in (F16, F32, I32))
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, i32), i32(16)), f32)
    if element == FLOAT16:
        return builder.fpext(builder.bitcast(value, f16), f32)
    return value


def emit_narrow(builder: Any, value: Any, element: Any) -> Any:
    f16, i16, i32 = (_shaped(kind, value) for kind in (F16, I16, I32))
    if element == BFLOAT16 and HAS_BFLOAT16:
        return builder.bitcast(builder.fptrunc(value, _shaped(BF16, value)), i16)
    if element == BFLOAT16:  # to the nearest, ties to even
        bits = builder.bitcast(value, i32)
        odd = builder.and_(builder.lshr(bits, i32(16)), i32(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, i32(0x7FFF))), i32(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, i32(0x7FC0), rounded), i16)
    if element == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, f16), i16)
    return value


def _shaped(element: Any, like: Any) -> Any:
    is_vector = isinstance(like.type, ir.VectorType)
    return ir.VectorType(element, like.type.count) if is_vector else element
