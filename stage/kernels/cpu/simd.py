"""The primitives that kernels need and numba lacks: 16-bit floats and a register-tiled product.

They are written in LLVM's portable vector types, which become AVX2, AVX-512 or NEON.
"""

# mypy: disallow-untyped-decorators=False
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # columns of a tile
ROWS = 6  # the most rows of a tile: their sums fill 12 of AVX2's 16 registers

_BFLOAT16, _FLOAT16 = types.int16, types.uint16  # see `jit.array`
_BFLOAT16_PAIRS = types.int32  # a row of 8 words, each with column i below column i + 8
_F16, _F32, _I16, _I32 = ir.HalfType(), ir.FloatType(), ir.IntType(16), ir.IntType(32)
_VECTOR = ir.VectorType(_F32, LANES)


@intrinsic
def widen(_: Any, element: Any) -> Any:
    """widen(x[i]): an element of any float type as float32."""
    return types.float32(element), lambda _c, b, _s, args: _widen(b, args[0], element)


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
    """narrow(value, x): a float32 rounded to the element type of `x`."""
    signature = like.dtype(types.float32, like)
    return signature, lambda _c, b, _s, args: _narrow(b, args[0], like.dtype)


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _c, b, _s, args: b.bitcast(args[0], _I32)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _c, b, _s, args: b.bitcast(args[0], _F32)


@intrinsic
def corner(_: Any, x: Any, index: Any) -> Any:
    """corner(x, (..., i, j)): the matrix that starts there, as (address, bytes between rows).

    Unlike a slice, it costs no reference count, and it does not keep `x` alive.
    """
    matrix = types.Tuple([types.CPointer(x.dtype), types.intp])

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        view = context.make_array(x)(context, builder, args[0])
        indices = cgutils.unpack_tuple(builder, args[1])
        address = cgutils.get_item_pointer(context, builder, x, view, indices)
        stride = builder.extract_value(view.strides, x.ndim - 2)
        return context.make_tuple(builder, matrix, [address, stride])

    return matrix(x, types.UniTuple(types.intp, x.ndim)), generate


@intrinsic
def multiply(
    _: Any, out: Any, left: Any, right: Any, upcoming: Any, rows: Any, depth: Any, add: Any
) -> Any:
    """out[:rows, :16] = left[:rows, :depth] @ right[:depth, :16], added to `out` if `add`.

    All four matrices come from `corner`, and `upcoming` is only prefetched. Each sum runs in the
    same order whatever `rows` is, so a row's result does not depend on its batch.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = [_Matrix(builder, args[i], signature.args[i][0].dtype) for i in range(4)]
        rows, depth, add = args[4:]
        end = builder.append_basic_block()
        switch = builder.switch(rows, end)
        for count in range(1, ROWS + 1):  # unrolled for each height, to keep sums in registers
            block = builder.append_basic_block()
            switch.add_case(count, block)
            builder.position_at_end(block)
            _tile(builder, matrices, [rows.type(row) for row in range(count)], depth, add)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(out, left, right, upcoming, types.intp, types.intp, types.boolean), generate


def _tile(builder: Any, matrices: list["_Matrix"], rows: list[Any], depth: Any, add: Any) -> None:
    out, left, right, upcoming = matrices
    sums = [cgutils.alloca_once(builder, _VECTOR) for _ in rows]
    for row, total in zip(rows, sums, strict=True):
        builder.store(_VECTOR(None), total)
        with builder.if_then(add):
            builder.store(out.load(row), total)
    with cgutils.for_range(builder, depth) as loop:
        upcoming.prefetch(loop.index)
        vector = right.load(loop.index)
        for row, total in zip(rows, sums, strict=True):
            operands = [left.broadcast(row, loop.index), vector, builder.load(total)]
            builder.store(_call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, operands), total)
    for row, total in zip(rows, sums, strict=True):
        out.store(row, builder.load(total))


class _Matrix:
    """Emits accesses to the rows of a matrix from `corner`. Values in registers are float32."""

    def __init__(self, builder: Any, matrix: Any, element: Any) -> None:
        self._builder, self._element = builder, element
        self._address, self._stride = cgutils.unpack_tuple(builder, matrix)
        self._stored = _F32 if element == types.float32 else _I16

    def load(self, row: Any) -> Any:
        if self._element == _BFLOAT16_PAIRS:
            return self._load_pairs(row)
        vector = ir.VectorType(self._stored, LANES)
        loaded = self._builder.load(self._row(row, vector), align=1, typ=vector)
        return _widen(self._builder, loaded, self._element)

    def store(self, row: Any, vector: Any) -> None:
        narrowed = _narrow(self._builder, vector, self._element)
        self._builder.store(narrowed, self._row(row, narrowed.type), align=1)

    def broadcast(self, row: Any, column: Any) -> Any:
        builder = self._builder
        element = builder.load(builder.gep(self._row(row, self._stored), [column]))
        value = _widen(builder, element, self._element)
        first = builder.insert_element(_VECTOR(None), value, _I32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))

    def prefetch(self, row: Any) -> None:
        read, keep_in_l2, data = _I32(0), _I32(2), _I32(1)
        arguments = [self._row(row, ir.IntType(8)), read, keep_in_l2, data]
        _call(self._builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    def _load_pairs(self, row: Any) -> Any:
        """A shift and a mask widen all 16, in half the instructions that plain bfloat16 takes."""
        builder, half = self._builder, ir.VectorType(_I32, LANES // 2)
        words = builder.load(self._row(row, half), align=1, typ=half)
        low, high = builder.shl(words, half(16)), builder.and_(words, half(-1 << 16))
        in_order = ir.VectorType(_I32, LANES)(list(range(LANES)))
        return builder.bitcast(builder.shuffle_vector(low, high, in_order), _VECTOR)

    def _row(self, row: Any, pointee: Any) -> Any:
        builder = self._builder
        start = builder.bitcast(self._address, ir.IntType(8).as_pointer())
        address = builder.gep(start, [builder.mul(row, self._stride)])
        return builder.bitcast(address, pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, LANES) if isinstance(like.type, ir.VectorType) else element


def _widen(builder: Any, value: Any, element: Any) -> Any:
    f16, f32, i32 = (_shaped(kind, value) for kind in (_F16, _F32, _I32))
    if element == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, i32), i32(16)), f32)
    if element == _FLOAT16:
        return builder.fpext(builder.bitcast(value, f16), f32)
    return value


def _narrow(builder: Any, value: Any, element: Any) -> Any:
    f16, i16, i32 = (_shaped(kind, value) for kind in (_F16, _I16, _I32))
    if element == _BFLOAT16:  # to the nearest, ties to even
        bits = builder.bitcast(value, i32)
        odd = builder.and_(builder.lshr(bits, i32(16)), i32(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, i32(0x7FFF))), i32(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.select(is_nan, i16(0x7FC0), builder.trunc(rounded, i16))
    if element == _FLOAT16:
        return builder.bitcast(builder.fptrunc(value, f16), i16)
    return value
