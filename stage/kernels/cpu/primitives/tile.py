"""The product that matmuls and attention are made of: a tile of sums, kept in vector registers."""

# mypy: disallow-untyped-decorators=False
from functools import reduce
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stage.kernels.cpu.primitives import products, simd
from stage.kernels.cpu.primitives.operands import (
    VECTORS,
    ColumnFactors,
    Scattered,
    Strided,
    rolled_loop,
)
from stage.kernels.cpu.primitives.products import FLOATS, WORDS
from stage.kernels.cpu.primitives.simd import F32, I8, I32

# The sums fill 24 of AVX-512's 32 registers, 12 of AVX2's 16, and 24 of NEON's 32.
ROWS = 6


@intrinsic
def multiply(
    _: Any, out: Any, left: Any, right: Any, upcoming: Any, size: Any, factors: Any, adds: Any
) -> Any:
    """Set the float32 out[:rows, :COLUMNS] to left[:rows] @ right[:depth], or add that if `adds`.

    `size` is (rows, depth). `right` is scattered, and so is `upcoming`, whose first `depth` rows
    are prefetched. Each sum runs in the same order whatever `rows` is, so a row's result does not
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
        self._out, self._left = (Strided(builder, each) for each in args[:2])
        self._right, self._upcoming = (Scattered(builder, each) for each in args[2:4])
        self._types = kinds[1][0].dtype, kinds[2][0].dtype
        self._is_integer = self._types[0] in (simd.INT8_WORDS, simd.INT16_WORDS)
        row_factors, *columns = cgutils.unpack_tuple(builder, args[5])
        self._row_factors = Strided(builder, row_factors)
        self._columns = ColumnFactors(builder, kinds[5][1:], columns)

    def emit(self, rows: int, depth: Any) -> None:
        builder, (left, _) = self._builder, self._types
        sums = [
            [cgutils.alloca_once_value(builder, self._start(row, v)) for v in range(VECTORS)]
            for row in range(rows)
        ]
        with rolled_loop(builder, depth) as loop:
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
        builder, zeros = self._builder, self._columns.zeros(vector, self._types[1])
        row_sum = builder.fptosi(self._row_factors.broadcast(row, I32(1), F32), WORDS)
        return builder.mul(row_sum, builder.neg(zeros))

    def _finish(self, sums: list[list[Any]], adds: bool) -> None:
        """Scale and store the sums. LLVM alone would fuse the addition in only some of the rows."""
        builder = self._builder
        gain = [FLOATS(products.E4M3_GAIN)] if self._types[1] == simd.E4M3 else []
        scales = [[*gain, *self._columns.scales(vector)] for vector in range(VECTORS)]
        for row, totals in enumerate(sums):
            own = [self._row_factors.broadcast(row, I32(0), F32)] if self._is_integer else []
            for vector, total in enumerate(map(builder.load, totals)):
                value = builder.sitofp(total, FLOATS) if self._is_integer else total
                *factors, last = FLOATS(1.0), *scales[vector], *own
                value = reduce(builder.fmul, factors, value)
                target = builder.gep(self._out.row(row, FLOATS), [I32(vector)])
                if adds:
                    value = products.emit_fma(builder, value, last, builder.load(target, align=1))
                builder.store(value if adds else builder.fmul(value, last), target, align=1)
