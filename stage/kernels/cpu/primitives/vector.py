"""Short vectors of float32 that stay in registers, for loops too short for LLVM to vectorise.

A vector has +, -, * and /, also with a float32, and its length is a compile-time constant.
"""

# mypy: disallow-untyped-decorators=False
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy import float32, int32

from stage.kernels.cpu.primitives import simd
from stage.kernels.cpu.primitives.jit import Pointer, inline
from stage.kernels.cpu.primitives.simd import F32, I16, I32, emit_call, emit_splat, shaped

Vector = Any

WIDE = 64  # the length at which `copy` and `encode` work
_TINY = float32(1e-30)  # so that a scale has an inverse


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"float32x{count}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(F32, kind.count))


def _alike(builder: Any, a: Any, b: Any) -> list[Any]:
    """Repeat whichever operand is a float32, if the other is a vector."""
    count = getattr(a.type, "count", None) or getattr(b.type, "count", None)
    return [emit_splat(builder, x, count) if count and x.type == F32 else x for x in (a, b)]


def _define(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def _(_: Any) -> Any:
        return lambda a, b: next((x for x in (a, b) if isinstance(x, _VectorType)), None)

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.float32)
    @lower_builtin(function, types.float32, _VectorType)
    def _(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_alike(builder, *args), flags=["contract"])


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic(prefer_literal=True)
def load(_: Any, source: Any, start: Any, stop: Any, count: Any) -> Any:
    """Widen `count` elements of a pointer from `start` on. Those from `stop` on are read as 0."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        kind = ir.VectorType(simd.STORED_AS.get(source.dtype, I16), count.literal_value)
        first, mask, is_whole = _range(builder, kind, *args[:3])
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                plain = builder.load(first, align=1, typ=kind), builder.block
            with partial:
                name, operands = f"llvm.masked.load.{_name(kind)}.p0", [first, I32(1), mask]
                masked = emit_call(builder, name, kind, [*operands, kind(None)]), builder.block
        loaded = builder.phi(kind)
        loaded.add_incoming(*plain)
        loaded.add_incoming(*masked)
        return simd.emit_widen(builder, loaded, source.dtype)

    if not isinstance(count, types.IntegerLiteral):
        return None
    return _VectorType(count.literal_value)(source, types.intp, types.intp, count), generate


@intrinsic
def store(_: Any, target: Any, start: Any, stop: Any, vector: Any) -> Any:
    """Round a vector into a pointer's elements from `start` on, but not beyond `stop`."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        value = simd.emit_narrow(builder, args[3], target.dtype)
        first, mask, is_whole = _range(builder, value.type, *args[:3])
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(value, first, align=1)
            with partial:
                name = f"llvm.masked.store.{_name(value.type)}.p0"
                emit_call(builder, name, ir.VoidType(), [value, first, I32(1), mask])

    return types.void(target, types.intp, types.intp, vector), generate


def _range(builder: Any, kind: Any, base: Any, start: Any, stop: Any) -> tuple[Any, Any, Any]:
    """Return a vector's address, the mask of its lanes before `stop`, and whether that is all."""
    first = builder.gep(builder.bitcast(base, kind.element.as_pointer()), [start])
    count = builder.sub(stop, start)
    is_whole = builder.icmp_signed(">=", count, count.type(kind.count))
    return builder.bitcast(first, kind.as_pointer()), _before(builder, count, kind.count), is_whole


def _before(builder: Any, stop: Any, count: int) -> Any:
    lanes = ir.VectorType(I32, count)(list(range(count)))
    return builder.icmp_signed("<", lanes, emit_splat(builder, builder.trunc(stop, I32), count))


def _name(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


@intrinsic
def keep(_: Any, vector: Any, start: Any, stop: Any, other: Any) -> Any:
    """Keep the lanes from `start` to `stop`, and set the rest to `other`."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        early, in_time = (_before(builder, bound, vector.count) for bound in args[1:3])
        is_kept = builder.and_(builder.not_(early), in_time)
        return builder.select(is_kept, *_alike(builder, args[0], args[3]))

    return vector(vector, types.intp, types.intp, types.float32), generate


@intrinsic
def at_least(_: Any, x: Any, floor: Any) -> Any:
    """Raise a vector or a float32 to `floor`, which may be a vector too. NaN stays NaN."""
    bound = floor if isinstance(floor, _VectorType) else types.float32
    return x(x, bound), lambda _c, b, _s, args: _emit_max(b, *_alike(b, *args))


@intrinsic
def at_most(_: Any, x: Any, ceiling: Any) -> Any:
    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        value, bound = _alike(builder, *args)
        return builder.select(builder.fcmp_ordered(">", value, bound), bound, value)

    return x(x, types.float32), generate


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


@intrinsic
def as_exponent(_: Any, x: Any) -> Any:
    """Return the float32, or the vector, whose exponent field is the low bits of `x`."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], shaped(I32, args[0]))
        return builder.bitcast(builder.shl(bits, bits.type(23)), args[0].type)

    return x(x), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return types.float32(vector), lambda _c, b, _s, args: _emit_reduction(b, args[0], b.fadd)


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Return the largest lane. A NaN may be passed over."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return _emit_reduction(builder, args[0], lambda a, b: _emit_max(builder, a, b))

    return types.float32(vector), generate


@intrinsic
def any_above(_: Any, vector: Any, bound: Any) -> Any:
    """Tell whether a lane exceeds the bound, much sooner than `largest` could."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        mask = builder.fcmp_ordered(">", *_alike(builder, *args))
        bits = builder.bitcast(mask, ir.IntType(vector.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector, types.float32), generate


@intrinsic
def magnitude(_: Any, vector: Any) -> Any:
    """Return the largest magnitude, or NaN if there is one, since its bits are the largest."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], shaped(I32, args[0]))
        sizes = builder.and_(bits, bits.type(0x7FFFFFFF))
        name = f"llvm.vector.reduce.umax.{_name(bits.type)}"
        return builder.bitcast(emit_call(builder, name, I32, [sizes]), F32)

    return types.float32(vector), generate


def _emit_reduction(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (count := vector.type.count) > 1:
        halves = range(count // 2), range(count // 2, count)
        vector = combine(*(simd.emit_lanes(builder, vector, half) for half in halves))
    return builder.extract_element(vector, I32(0))


@inline
def copy(target: Pointer, source: Pointer, count: int) -> None:
    """Copy so many elements, and convert them to the target's type."""
    for at in range(0, count, WIDE):
        store(target, at, count, load(source, at, count, WIDE))


@inline
def peak(source: Pointer, start: int, stop: int) -> Any:
    """Return `magnitude` for a range of elements."""
    bits = int32(0)
    for at in range(start, stop, WIDE):
        bits = max(bits, simd.to_bits(magnitude(load(source, at, stop, WIDE))))
    return simd.from_bits(bits)


@inline
def encode(
    target: Pointer, source: Pointer, start: int, stop: int, is_exact: bool
) -> tuple[Any, Any]:
    """Convert a range of elements, scaled to fill the target's type if that needs a scale.

    Return the scale, and the sum of what was stored if that is integers. Unless `is_exact`, a value
    that is next to a tie may be rounded the other way, which saves a division.
    """
    limit, scale, factor, stored = simd.largest_value(target), float32(1), float32(1), float32(0)
    if limit:
        top = peak(source, start, stop)
        scale, factor = top / limit, limit / at_least(top, _TINY)
    for at in range(start, stop, WIDE):
        values = load(source, at, stop, WIDE)
        store(target, at, stop, values / at_least(scale, _TINY) if is_exact else values * factor)
        if limit:
            stored += total(load(target, at, stop, WIDE))
    return scale, stored
