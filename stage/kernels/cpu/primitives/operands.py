"""How the operands of a tile are addressed, in emitted code.

A *strided* operand is (address, bytes between rows). A *scattered* one is (address, row offsets,
column offsets), with one column offset for each vector of 16, all in bytes. So it can be a panel of
weights, or keys or values across pages. One of its rows may interleave several steps of the sum.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from stage.kernels.cpu.primitives import simd
from stage.kernels.cpu.primitives.jit import FEATURES, Array, inline
from stage.kernels.cpu.primitives.products import E4M3_GAIN, FLOATS, LANES, WORDS
from stage.kernels.cpu.primitives.simd import I8, I16, I32, address, emit_splat

VECTORS = 4 if "avx512f" in FEATURES else 1
COLUMNS = VECTORS * LANES

# FP4 is widened to twice its values, and its scales in FP8 are widened through float16.
_FP4_GAINS = {simd.E8M0: 1 / 2, simd.E4M3: E4M3_GAIN / 2}


@inline
def rows_from(matrix: Array, first: int) -> Any:
    """Return a matrix's rows from `first` on, as a strided operand."""
    return address(matrix, (first,)), matrix.strides[0]


class Strided:
    def __init__(self, builder: Any, matrix: Any) -> None:
        self._builder = builder
        self._address, self._stride = cgutils.unpack_tuple(builder, matrix)

    def broadcast(self, row: int, word: Any, kind: Any) -> Any:
        """Load 32 bits of a row into every lane."""
        builder = self._builder
        value = builder.load(builder.gep(self.row(row, kind), [word]), align=1)
        return emit_splat(builder, value, LANES)

    def row(self, row: int, pointee: Any) -> Any:
        offset = self._builder.mul(self._stride, self._stride.type(row))
        return emit_offset(self._builder, self._address, offset, pointee)


class Scattered:
    def __init__(self, builder: Any, matrix: Any) -> None:
        self._builder = builder
        address, self._rows, columns = cgutils.unpack_tuple(builder, matrix)
        offsets = (builder.load(builder.gep(columns, [I32(i)])) for i in range(VECTORS))
        self._columns = [emit_offset(builder, address, offset, I8) for offset in offsets]

    def row(self, row: Any, pointee: Any) -> list[Any]:
        offset = self._builder.load(self._builder.gep(self._rows, [row]))
        return [emit_offset(self._builder, column, offset, pointee) for column in self._columns]


def emit_offset(builder: Any, address: Any, count: Any, pointee: Any) -> Any:
    start = builder.bitcast(address, I8.as_pointer())
    return builder.bitcast(builder.gep(start, [count]), pointee.as_pointer())


def emit_opaque(builder: Any, address: Any) -> Any:
    """Hide where an address comes from, so that LLVM neither derives it anew nor merges loads."""
    return builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)


class ColumnFactors:
    """The scales and the zero points of a right operand's columns. Either may be None."""

    def __init__(self, builder: Any, kinds: Any, pointers: Any) -> None:
        self._builder, (self._scales, self._zeros) = builder, pointers
        self._scale_type, self._zero_type = (getattr(kind, "dtype", None) for kind in kinds)
        self.gain = FLOATS(_FP4_GAINS.get(self._scale_type, 1.0))  # which `scales` leaves out

    def scales(self, vector: int, group: Any = None) -> list[Any]:
        """Return a list of one vector, or an empty one. `group` counts on from the first."""
        if not (kind := self._scale_type):
            return []
        builder, start = self._builder, self._scales
        if group is not None:
            start = builder.gep(start, [builder.mul(group, group.type(COLUMNS))])
        stored = self._load(start, vector, simd.STORED_AS.get(kind, I16))
        if kind == simd.E8M0:
            return [builder.bitcast(builder.shl(builder.zext(stored, WORDS), WORDS(23)), FLOATS)]
        if kind == simd.E4M3:
            halves = simd.shaped(I16, stored)
            shifted = builder.shl(builder.sext(stored, halves), halves(7))
            stored, kind = builder.and_(shifted, halves(~0x4000)), simd.FLOAT16
        return [simd.emit_widen(builder, stored, kind)]

    def zeros(self, vector: int, right: Any) -> Any:
        if not self._zero_type:
            return WORDS(simd.DEFAULT_ZEROS.get(right, 0))
        return self._builder.zext(self._load(self._zeros, vector, I8), WORDS)

    def _load(self, address: Any, vector: int, element: Any) -> Any:
        vectors = self._builder.bitcast(address, ir.VectorType(element, LANES).as_pointer())
        return self._builder.load(self._builder.gep(vectors, [I32(vector)]), align=1)


@contextmanager
def rolled_loop(builder: Any, stop: Any, step: Any = None) -> Iterator[Any]:
    """Emit a loop that LLVM may not unroll, since unrolling would spill a tile's sums."""
    with cgutils.for_range_slice(builder, stop.type(0), stop, step or stop.type(1)) as (index, _):
        yield cgutils.Loop(index, None)
        body = builder.block
    module = builder.module
    hint = ir.MDValue(module, [], name=str(len(module.metadata)))
    hint.operands = hint, module.add_metadata(["llvm.loop.unroll.disable"])
    body.terminator.set_metadata("llvm.loop", hint)
