"""The one product that matmuls and attention are made of: a tile of sums, kept in registers.

The right operand is *scattered*: (address, row offsets, column offsets), with one column offset for
each vector of 16, all in bytes. So it can be a panel of weights, or keys or values across pages.
One of its rows may hold several steps of the sum, interleaved. The other operands are (address,
bytes between rows).
"""

# mypy: disallow-untyped-decorators=False
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stage.kernels.cpu.primitives import products, simd
from stage.kernels.cpu.primitives.jit import FEATURES
from stage.kernels.cpu.primitives.products import FLOATS, LANES, WORDS
from stage.kernels.cpu.primitives.simd import F32, I8, I16, I32, emit_splat

# The sums fill 24 of AVX-512's 32 registers, 12 of AVX2's 16, and 24 of NEON's 32.
ROWS, VECTORS = 6, 4 if "avx512f" in FEATURES else 1
COLUMNS = VECTORS * LANES


@intrinsic
def multiply(
    _: Any, out: Any, left: Any, right: Any, upcoming: Any, size: Any, factors: Any, adds: Any
) -> Any:
    """Set the float32 out[:rows, :COLUMNS] to left[:rows] @ right[:depth], or add that if `adds`.

    `size` is (rows, depth). The first `depth` rows of `upcoming`, which is scattered too, are
    prefetched. Each sum runs in the same order whatever `rows` is, so a row's result does not
    depend on its batch.

    `factors` is (row factors, column scales, column zeros), of which the last two may be None. A
    row's factors are what `vector.encode` returned for it, and count only if `left` is integers.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tile = _Tile(builder, signature.args, args)
        rows, depth = cgutils.unpack_tuple(builder, args[4])
        end = builder.append_basic_block()
        switch = builder.switch(rows, end)
        for count in range(1, ROWS + 1):  # unrolled for each height, to keep sums in registers
            block = builder.append_basic_block()
            switch.add_case(count, block)
            builder.position_at_end(block)
            tile.emit(count, depth)
            builder.branch(end)
        builder.position_at_end(end)

    size = types.UniTuple(types.intp, 2)
    return types.void(out, left, right, upcoming, size, factors, types.boolean), generate


class _Tile:
    def __init__(self, builder: Any, kinds: Any, args: Any) -> None:
        self._builder, self._adds = builder, args[6]
        self._out, self._left = (_Strided(builder, each) for each in args[:2])
        self._right, self._upcoming = (_Scattered(builder, each) for each in args[2:4])
        self._types = kinds[1][0].dtype, kinds[2][0].dtype
        self._is_integer = self._types[0] in (simd.INT8_WORDS, simd.INT16_WORDS)
        row_factors, self._scales, self._zeros = cgutils.unpack_tuple(builder, args[5])
        self._row_factors = _Strided(builder, row_factors)
        _, self._scale_type, self._zero_type = (getattr(x, "dtype", None) for x in kinds[5])

    def emit(self, rows: int, depth: Any) -> None:
        builder, (left, _) = self._builder, self._types
        sums = [
            [cgutils.alloca_once_value(builder, self._start(row, v)) for v in range(VECTORS)]
            for row in range(rows)
        ]
        with _rolled_loop(builder, depth) as loop:
            for target in self._upcoming.row(loop.index, I8):
                simd.emit_prefetch(builder, target)
            kind = products.loaded_type(*self._types)
            loaded = [builder.load(at, align=1) for at in self._right.row(loop.index, kind)]
            parts = [products.emit_parts(builder, each, *self._types) for each in loaded]
            first = builder.mul(loop.index, depth.type(len(parts[0])))
            for step, vectors in enumerate(zip(*parts, strict=True)):
                for row, totals in enumerate(sums):
                    words = self._left.broadcast(row, builder.add(first, depth.type(step)), I32)
                    for part, total in zip(vectors, totals, strict=True):
                        operands = builder.load(total), part, words
                        builder.store(products.emit_add_product(builder, *operands, left), total)
        with builder.if_else(self._adds) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    self._finish(sums, adds)

    def _start(self, row: int, vector: int) -> Any:
        """Start a sum of integers from what the right operand's zero points take away."""
        if not self._is_integer:
            return FLOATS(None)
        if self._types[1] == simd.INT8:
            return WORDS(None)
        builder, zeros = self._builder, WORDS(simd.DEFAULT_ZEROS[self._types[1]])
        if self._zero_type:
            zeros = builder.zext(self._columns(self._zeros, vector, I8), WORDS)
        row_sum = builder.fptosi(self._row_factors.broadcast(row, I32(1), F32), WORDS)
        return builder.mul(row_sum, builder.neg(zeros))

    def _finish(self, sums: list[list[Any]], adds: bool) -> None:
        builder, contract = self._builder, {"flags": ["contract"]}
        gain = [FLOATS(products.E4M3_GAIN)] if self._types[1] == simd.E4M3 else []
        scales = [[*gain, *self._column_scales(vector)] for vector in range(VECTORS)]
        for row, totals in enumerate(sums):
            own = [self._row_factors.broadcast(row, I32(0), F32)] if self._is_integer else []
            for vector, total in enumerate(map(builder.load, totals)):
                value = builder.sitofp(total, FLOATS) if self._is_integer else total
                for factor in (*scales[vector], *own):
                    value = builder.fmul(value, factor, **contract)
                target = builder.gep(self._out.row(row, FLOATS), [I32(vector)])
                if adds:
                    value = builder.fadd(value, builder.load(target, align=1), **contract)
                builder.store(value, target, align=1)

    def _column_scales(self, vector: int) -> list[Any]:
        if not (kind := self._scale_type):
            return []
        stored = self._columns(self._scales, vector, simd.STORED_AS.get(kind, I16))
        return [simd.emit_widen(self._builder, stored, kind)]

    def _columns(self, address: Any, vector: int, element: Any) -> Any:
        vectors = self._builder.bitcast(address, ir.VectorType(element, LANES).as_pointer())
        return self._builder.load(self._builder.gep(vectors, [I32(vector)]), align=1)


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


class _Strided:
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
        return _offset(self._builder, self._address, offset, pointee)


class _Scattered:
    def __init__(self, builder: Any, matrix: Any) -> None:
        self._builder = builder
        address, self._rows, columns = cgutils.unpack_tuple(builder, matrix)
        offsets = (builder.load(builder.gep(columns, [I32(i)])) for i in range(VECTORS))
        self._columns = [_offset(builder, address, offset, I8) for offset in offsets]

    def row(self, row: Any, pointee: Any) -> list[Any]:
        offset = self._builder.load(self._builder.gep(self._rows, [row]))
        return [_offset(self._builder, column, offset, pointee) for column in self._columns]


def _offset(builder: Any, address: Any, count: Any, pointee: Any) -> Any:
    start = builder.bitcast(address, I8.as_pointer())
    return builder.bitcast(builder.gep(start, [count]), pointee.as_pointer())
