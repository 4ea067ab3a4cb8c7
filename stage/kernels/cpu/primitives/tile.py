"""The one product that matmuls and attention are made of: a tile of sums, kept in registers.

The right operand is *scattered*: (address, row offsets, column offsets), with one column offset for
each vector of 16, all in bytes. So it can be a panel of weights, or keys or values across pages.
In bfloat16, each of its rows holds two steps of the sum, interleaved. The other operands are
(address, bytes between rows).
"""

# mypy: disallow-untyped-decorators=False
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stage.kernels.cpu.primitives import simd
from stage.kernels.cpu.primitives.jit import FEATURES
from stage.kernels.cpu.primitives.simd import BF16, BFLOAT16, F32, HAS_BFLOAT16, I16, I32

LANES = 16
# The sums fill 24 of AVX-512's 32 registers, 12 of AVX2's 16, and 24 of NEON's 32.
ROWS, VECTORS = 6, 4 if "avx512f" in FEATURES else 1
COLUMNS = VECTORS * LANES

_BYTE = ir.IntType(8)
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_PAIRS = ir.VectorType(BF16, 2 * LANES)


def left_type(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that a left operand must have. Native bfloat16 is twice as fast."""
    return dtype if dtype == torch.bfloat16 and HAS_BFLOAT16 else torch.float32


@intrinsic
def multiply(_: Any, out: Any, left: Any, right: Any, upcoming: Any, rows: Any, depth: Any) -> Any:
    """Set out[:rows, :COLUMNS] = left[:rows] @ the first `depth` rows of `right`.

    The first `depth` rows of `upcoming`, which is scattered too, are prefetched. Each sum runs in
    the same order whatever `rows` is, so a row's result does not depend on its batch.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kinds = _Strided, _Strided, _Scattered, _Scattered
        operands = [kinds[i](builder, args[i], signature.args[i][0].dtype) for i in range(4)]
        rows, depth = args[4:]
        end = builder.append_basic_block()
        switch = builder.switch(rows, end)
        for count in range(1, ROWS + 1):  # unrolled for each height, to keep sums in registers
            block = builder.append_basic_block()
            switch.add_case(count, block)
            builder.position_at_end(block)
            _emit_tile(builder, operands, count, depth)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(out, left, right, upcoming, types.intp, types.intp), generate


def _emit_tile(builder: Any, operands: list[Any], rows: int, depth: Any) -> None:
    out, left, right, upcoming = operands
    zero = _FLOATS(None)
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(VECTORS)] for _ in range(rows)]
    is_dot = left.element == BFLOAT16
    add_product = _dot if is_dot else _fma
    steps = 2 if right.element == BFLOAT16 and not is_dot else 1
    with _rolled_loop(builder, depth) as loop:
        upcoming.prefetch(loop.index)
        loaded = right.load(loop.index)
        for step in range(steps):
            vectors = loaded if is_dot else [right.widen(vector, step) for vector in loaded]
            word = builder.add(builder.mul(loop.index, depth.type(steps)), depth.type(step))
            for row, totals in enumerate(sums):
                factor = left.broadcast(row, word)
                for vector, total in zip(vectors, totals, strict=True):
                    builder.store(add_product(builder, builder.load(total), vector, factor), total)
    for row, totals in enumerate(sums):
        out.store(row, [builder.load(total) for total in totals])


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Emit a loop that LLVM may not unroll, since unrolling would spill a tile's sums."""
    with cgutils.for_range(builder, count) as loop:
        yield loop
        body = builder.block
    module = builder.module
    hint = ir.MDValue(module, [], name=str(len(module.metadata)))
    hint.operands = hint, module.add_metadata(["llvm.loop.unroll.disable"])
    body.terminator.set_metadata("llvm.loop", hint)


def _fma(builder: Any, total: Any, vector: Any, factor: Any) -> Any:
    operands = [vector, builder.bitcast(factor, _FLOATS), total]
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, operands)


def _dot(builder: Any, total: Any, *words: Any) -> Any:
    """Each lane adds the two products of a pair of bfloat16."""
    pairs = [builder.bitcast(word, _PAIRS) for word in words]
    return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, [total, *pairs])


class _Strided:
    def __init__(self, builder: Any, matrix: Any, element: Any) -> None:
        self._builder, self.element = builder, element
        self._address, self._stride = cgutils.unpack_tuple(builder, matrix)

    def broadcast(self, row: int, word: Any) -> Any:
        """Load 32 bits of a row into every lane: one float32, or a pair of bfloat16."""
        builder = self._builder
        value = builder.load(builder.gep(self._row(row, I32), [word]), align=1)
        first = builder.insert_element(_WORDS(None), value, I32(0))
        return builder.shuffle_vector(first, first, _WORDS(None))

    def store(self, row: int, vectors: list[Any]) -> None:
        builder = self._builder
        for index, vector in enumerate(vectors):
            narrowed = simd.emit_narrow(builder, vector, self.element)
            builder.store(narrowed, builder.gep(self._row(row, narrowed.type), [I32(index)]), 1)

    def _row(self, row: int, pointee: Any) -> Any:
        offset = self._builder.mul(self._stride, self._stride.type(row))
        return _offset(self._builder, self._address, offset, pointee)


class _Scattered:
    def __init__(self, builder: Any, matrix: Any, element: Any) -> None:
        self._builder, self.element = builder, element
        address, self._rows, columns = cgutils.unpack_tuple(builder, matrix)
        offsets = (builder.load(builder.gep(columns, [I32(i)])) for i in range(VECTORS))
        self._columns = [_offset(builder, address, offset, _BYTE) for offset in offsets]

    def load(self, row: Any) -> list[Any]:
        kinds = {types.float32: _FLOATS, BFLOAT16: _WORDS}
        kind = kinds.get(self.element, ir.VectorType(I16, LANES))
        return [self._builder.load(ptr, align=1, typ=kind) for ptr in self._row(row, kind)]

    def widen(self, vector: Any, step: int) -> Any:
        builder = self._builder
        if self.element != BFLOAT16:
            return simd.emit_widen(builder, vector, self.element)
        bits = builder.and_(vector, _WORDS(-1 << 16)) if step else builder.shl(vector, _WORDS(16))
        return builder.bitcast(bits, _FLOATS)

    def prefetch(self, row: Any) -> None:
        read, keep_in_l2, data = I32(0), I32(2), I32(1)
        for ptr in self._row(row, _BYTE):
            _call(self._builder, "llvm.prefetch.p0", ir.VoidType(), [ptr, read, keep_in_l2, data])

    def _row(self, row: Any, pointee: Any) -> list[Any]:
        offset = self._builder.load(self._builder.gep(self._rows, [row]))
        return [_offset(self._builder, column, offset, pointee) for column in self._columns]


def _offset(builder: Any, address: Any, count: Any, pointee: Any) -> Any:
    start = builder.bitcast(address, _BYTE.as_pointer())
    return builder.bitcast(builder.gep(start, [count]), pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
