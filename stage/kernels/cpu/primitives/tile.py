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
    emit_offset,
    emit_opaque,
    rolled_loop,
)
from stage.kernels.cpu.primitives.products import FLOATS, LANES, WORDS
from stage.kernels.cpu.primitives.simd import F32, I8, I32, emit_splat

# The sums fill 24 of AVX-512's 32 registers, 12 of AVX2's 16, and 24 of NEON's 32.
ROWS = 6


@intrinsic
def multiply(
    _: Any, out: Any, left: Any, right: Any, upcoming: Any, size: Any, factors: Any, adds: Any
) -> Any:
    """Set the float32 out[:rows, :COLUMNS] to left[:rows] @ right[:depth], or add that if `adds`.

    `size` is (rows, depth, run, bytes between a run's rows in `right`, and those in `upcoming`).
    Both are scattered, and the first `depth` rows of `upcoming` are prefetched. Only the offset of
    each run's first row is looked up, since a load for each would slow integer products by a sixth.
    Each sum runs in the same order whatever `rows` is, so a row's result does not depend on its
    batch.

    `factors` is (row factors, column scales, column zeros), of which the last two may be None. A
    row's factors are what `vector.encode` returned for it, and count only if `left` is integers.
    In FP4 each run is a group, and the column scales of one follow those of the last.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tile = _Tile(builder, signature.args, args)
        rows, *extent = cgutils.unpack_tuple(builder, args[4])
        end = builder.append_basic_block()
        switch = builder.switch(rows, end)
        for count in range(1, ROWS + 1):  # unrolled for each height, to keep sums in registers
            block = builder.append_basic_block()
            switch.add_case(count, block)
            builder.position_at_end(block)
            tile.emit(count, *extent)
            builder.branch(end)
        builder.position_at_end(end)

    size = types.UniTuple(types.intp, 5)
    return types.void(out, left, right, upcoming, size, factors, types.boolean), generate


class _Tile:
    def __init__(self, builder: Any, kinds: Any, args: Any) -> None:
        self._builder, self._adds = builder, args[6]
        self._out, self._left = (Strided(builder, each) for each in args[:2])
        self._right, self._upcoming = (Scattered(builder, each) for each in args[2:4])
        self._types = kinds[1][0].dtype, kinds[2][0].dtype
        self._is_integer = self._types[0] in (simd.INT8_WORDS, simd.INT16_WORDS)
        self._is_fp4 = self._types[1] == simd.E2M1
        row_factors, *columns = cgutils.unpack_tuple(builder, args[5])
        self._row_factors = Strided(builder, row_factors)
        self._columns = ColumnFactors(builder, kinds[5][1:], columns)

    def emit(self, rows: int, depth: Any, run: Any, stride: Any, upcoming_stride: Any) -> None:
        builder, kind = self._builder, products.loaded_type(*self._types)
        sums = [
            [cgutils.alloca_once_value(builder, self._start(row, v)) for v in range(VECTORS)]
            for row in range(rows)
        ]
        results, group = sums, cgutils.alloca_once_value(builder, depth.type(0))
        if self._is_fp4:
            results = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in x] for x in sums]
        lefts = [emit_opaque(builder, self._left.row(row, I32)) for row in range(rows)]
        with rolled_loop(builder, depth, run) as outer:
            rights, ahead = (each.row(outer.index, I8) for each in (self._right, self._upcoming))
            rest, one = builder.sub(depth, outer.index), run.type(1)
            # The second comparison lets LLVM drop the inner loop if `run` is the constant 1.
            is_short = builder.and_(*(builder.icmp_signed("<", x, run) for x in (rest, one)))
            count = run if self._is_fp4 else builder.select(is_short, rest, run)
            with rolled_loop(builder, count) as inner:
                for target in ahead:
                    offset = builder.mul(inner.index, upcoming_stride)
                    simd.emit_prefetch(builder, builder.gep(target, [offset]))
                offset = builder.mul(inner.index, stride)
                sources = [emit_offset(builder, each, offset, kind) for each in rights]
                self._add_products(sums, lefts, sources, builder.add(outer.index, inner.index))
            if self._is_fp4:
                self._end_group(results, sums, builder.load(group))
                builder.store(builder.add(builder.load(group), one), group)
        with builder.if_else(self._adds) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    self._finish(results, adds)

    def _add_products(self, sums: Any, lefts: list[Any], sources: list[Any], index: Any) -> None:
        """Multiply the right operand's row of that index, whose vectors are at `sources`."""
        builder, (left, right) = self._builder, self._types

        def widen(source: Any) -> list[Any]:
            return products.emit_parts(builder, builder.load(source, align=1), left, right)

        parts = [widen(source) for source in sources]
        steps = len(parts[0])
        for step in range(steps):
            if step and right == simd.BFLOAT16 and VECTORS == 1:
                # No register is left to hold the load, and LLVM would spill a sum instead.
                parts = [widen(emit_opaque(builder, source)) for source in sources]
            word = builder.add(builder.mul(index, index.type(steps)), index.type(step))
            for row, totals in zip(lefts, sums, strict=True):
                words = emit_splat(builder, builder.load(builder.gep(row, [word]), align=1), LANES)
                for each, total in zip(parts, totals, strict=True):
                    operands = builder.load(total), each[step], words
                    builder.store(products.emit_add_product(builder, *operands, left), total)

    def _end_group(self, results: list[list[Any]], sums: list[list[Any]], group: Any) -> None:
        """Scale a group's integer sums, add them to the results, and start them again."""
        builder = self._builder
        for vector in range(VECTORS):
            (scales,) = self._columns.scales(vector, group)
            for result, total in zip(results, sums, strict=True):
                value = builder.sitofp(builder.load(total[vector]), FLOATS)
                value = products.emit_fma(builder, value, scales, builder.load(result[vector]))
                builder.store(value, result[vector])
                builder.store(WORDS(None), total[vector])

    def _start(self, row: int, vector: int) -> Any:
        """Start a sum of integers from what the right operand's zero points take away."""
        if not self._is_integer:
            return FLOATS(None)
        if self._types[1] in (simd.INT8, simd.E2M1):
            return WORDS(None)
        builder, zeros = self._builder, self._columns.zeros(vector, self._types[1])
        row_sum = builder.fptosi(self._row_factors.broadcast(row, I32(1), F32), WORDS)
        return builder.mul(row_sum, builder.neg(zeros))

    def _finish(self, sums: list[list[Any]], adds: bool) -> None:
        """Scale and store the sums. LLVM alone would fuse the addition in only some of the rows."""
        builder = self._builder
        gain = [FLOATS(products.E4M3_GAIN)] if self._types[1] == simd.E4M3 else []
        scales = [[*gain, *self._columns.scales(vector)] for vector in range(VECTORS)]
        scales = [[self._columns.gain]] * VECTORS if self._is_fp4 else scales
        for row, totals in enumerate(sums):
            own = [self._row_factors.broadcast(row, I32(0), F32)] if self._is_integer else []
            for vector, total in enumerate(map(builder.load, totals)):
                value = builder.sitofp(total, FLOATS) if total.type == WORDS else total
                *factors, last = FLOATS(1.0), *scales[vector], *own
                value = reduce(builder.fmul, factors, value)
                target = builder.gep(self._out.row(row, FLOATS), [I32(vector)])
                if adds:
                    value = products.emit_fma(builder, value, last, builder.load(target, align=1))
                builder.store(value if adds else builder.fmul(value, last), target, align=1)
