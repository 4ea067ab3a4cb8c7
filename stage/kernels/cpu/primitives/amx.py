"""Products of bfloat16 on AMX, Intel's matrix unit, whose eight registers each hold 16 rows.

Its right operand is a *dense panel*: [depth / 2, `COLUMNS`, 2] in bfloat16. That is how bfloat16
weights are packed. Anything else is first widened or gathered into one.
"""

# mypy: disallow-untyped-decorators=False
import ctypes
from itertools import product
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stage.kernels.cpu.primitives import products, simd
from stage.kernels.cpu.primitives.jit import FEATURES, Array, helper
from stage.kernels.cpu.primitives.operands import (
    COLUMNS,
    VECTORS,
    ColumnFactors,
    Scattered,
    emit_offset,
    rolled_loop,
)
from stage.kernels.cpu.primitives.products import FLOATS, LANES, WORDS
from stage.kernels.cpu.primitives.simd import CACHE_LINE, I8, I32, emit_call, emit_lanes

ROWS = 32
STREAMS = 16  # A core with AMX reads memory a quarter faster at so many places than at one.
NOTHING = 0, 0, 0, 1  # to prefetch
STEP = 32  # the inputs that one instruction sums

_WORD = cgutils.intp_t
_PANEL_ROW = 4 * COLUMNS  # bytes
_SUMS, _LEFTS, _RIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the registers
_CONFIG = ir.VectorType(_WORD, 8)
# A process must ask Linux for the registers: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_IS_GRANTED = "amx-bf16" in FEATURES and ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0


def serves(dtype: torch.dtype) -> bool:
    return _IS_GRANTED and dtype == torch.bfloat16


@helper
def zeroed(rows: int, columns: int) -> Array:
    """Allocate an operand of bfloat16, whose padding must not be NaN."""
    matrix = simd.aligned(rows, columns, np.int16)
    matrix[:] = 0
    return matrix


@intrinsic
def multiply(_: Any, out: Any, left: Any, panel: Any, upcoming: Any, size: Any, adds: Any) -> Any:
    """Set the float32 out[:rows, :COLUMNS] to left[:rows] @ panel, or add that if `adds`.

    `size` is (rows, steps), `out` and `left` are strided, and `panel` is an integer address.
    `upcoming` is (address, bytes, share, shares): that share of those bytes is prefetched.
    """

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        sums, lefts, ahead, (rows, steps) = (
            cgutils.unpack_tuple(builder, args[index]) for index in (0, 1, 3, 4)
        )
        unit, panel = _Unit(builder, rows), builder.inttoptr(args[2], I8.as_pointer())
        prefetcher = _Prefetcher(builder, ahead, builder.mul(steps, _WORD(VECTORS // 2)))
        for first in range(0, VECTORS, 2):
            places = [
                (_SUMS[half][side], *unit.place(sums, half, _WORD((first + side) * CACHE_LINE)))
                for half, side in product(range(2), repeat=2)
            ]
            with builder.if_else(args[5]) as (adding, setting):
                with adding:
                    unit.run("tileloadd64", places)
                with setting:
                    unit.run("tilezero", [place[:1] for place in places])
            with rolled_loop(builder, steps) as step:
                start = builder.mul(step.index, _WORD(STEP // 2 * _PANEL_ROW))
                rights = builder.gep(builder.gep(panel, [start]), [I32(first * CACHE_LINE)])
                unit.add_products(lefts, builder.mul(step.index, _WORD(2 * STEP)), rights)
                prefetcher.advance()
            unit.run("tilestored64", places)

    upcoming, size = types.UniTuple(types.intp, 4), types.UniTuple(types.intp, 2)
    return types.void(out, left, types.intp, upcoming, size, types.boolean), generate


class _Prefetcher:
    """A prefetcher goes through `STREAMS` parts of a range side by side, in a number of turns."""

    def __init__(self, builder: Any, upcoming: Any, turns: Any) -> None:
        start, size, share, shares = upcoming
        self._builder, self._start = builder, builder.inttoptr(start, I8.as_pointer())
        self._stride = builder.udiv(size, _WORD(STREAMS))
        self._each = builder.udiv(size, builder.mul(builder.mul(shares, turns), _WORD(CACHE_LINE)))
        first = builder.mul(builder.mul(share, turns), self._each)
        self._line = cgutils.alloca_once_value(builder, first)

    def advance(self) -> None:
        builder, streams = self._builder, _WORD(STREAMS)
        with rolled_loop(builder, self._each):
            line = builder.load(self._line)
            stream = builder.mul(builder.urem(line, streams), self._stride)
            within = builder.mul(builder.udiv(line, streams), _WORD(CACHE_LINE))
            simd.emit_prefetch(builder, builder.gep(self._start, [builder.add(stream, within)]))
            builder.store(builder.add(line, _WORD(1)), self._line)


class _Unit:
    """The rows are split into two halves of equal height, which share a row if they are odd."""

    def __init__(self, builder: Any, rows: Any) -> None:
        self._builder, self._second = builder, builder.lshr(rows, _WORD(1))
        height = builder.sub(rows, self._second)
        # The palette, each register's 64 bytes in a row, and then each one's number of rows.
        widths, full = 0x0040_0040_0040_0040, _WORD(0x1010_0000_0000_0000)
        heights = builder.add(builder.mul(height, _WORD(0x0101_0101_0101)), full)
        wanted = builder.insert_element(
            _CONFIG([1, 0, widths, widths, 0, 0, 0, 0]), heights, I32(6)
        )
        config = cgutils.alloca_once(builder, _CONFIG)
        self.run("sttilecfg", [(config,)])  # which takes a tenth of the time of loading one
        differences = builder.bitcast(builder.icmp_signed("!=", builder.load(config), wanted), I8)
        with builder.if_then(builder.icmp_signed("!=", differences, I8(0)), likely=False):
            builder.store(wanted, config)
            self.run("ldtilecfg", [(config,)])

    def place(self, matrix: Any, half: int, column: Any) -> tuple[Any, Any]:
        """Return the address and the stride of a half's rows, from a byte in each on."""
        address, stride = matrix
        offset = self._builder.mul(stride, self._second) if half else _WORD(0)
        return emit_offset(self._builder, address, self._builder.add(offset, column), I8), stride

    def add_products(self, lefts: Any, column: Any, rights: Any) -> None:
        """Multiply one step, loading each register just before its first use."""
        for half, side in product(range(2), repeat=2):
            if side == 0:
                self.run("tileloadd64", [(_LEFTS[half], *self.place(lefts, half, column))])
            if half == 0:
                source = self._builder.gep(rights, [I32(side * CACHE_LINE)])
                self.run("tileloadd64", [(_RIGHTS[side], source, _WORD(_PANEL_ROW))])
            self.run("tdpbf16ps", [(_SUMS[half][side], _LEFTS[half], _RIGHTS[side])])

    def run(self, instruction: str, uses: list[Any]) -> None:
        for operands in uses:
            values = [I8(each) if isinstance(each, int) else each for each in operands]
            emit_call(self._builder, f"llvm.x86.{instruction}", ir.VoidType(), values)


@intrinsic
def widen(_: Any, panel: Any, right: Any, upcoming: Any, depth: Any, factors: Any) -> Any:
    """Fill a dense panel from `depth` rows of a scattered operand, and prefetch those of another.

    `factors` is (column scales, column zeros), either of which may be None.
    """
    kind = right[0].dtype

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        source, ahead = (Scattered(builder, each) for each in args[1:3])
        columns = ColumnFactors(builder, factors, cgutils.unpack_tuple(builder, args[4]))
        scaling = [
            ([builder.fmul(x, columns.gain) for x in columns.scales(v)], columns.zeros(v, kind))
            for v in range(VECTORS)
        ]
        left = simd.INT8_WORDS if kind in simd.DEFAULT_ZEROS else simd.BFLOAT16
        target = builder.bitcast(args[0], WORDS.as_pointer())
        with rolled_loop(builder, args[3]) as loop:
            for line in ahead.row(loop.index, I8):
                simd.emit_prefetch(builder, line)
            for vector, at in enumerate(source.row(loop.index, products.loaded_type(left, kind))):
                pairs = _emit_pairs(builder, builder.load(at, align=1), kind, *scaling[vector])
                first = builder.gep(target, [builder.mul(loop.index, _WORD(len(pairs) * VECTORS))])
                for row, words in enumerate(pairs):
                    builder.store(words, builder.gep(first, [I32(row * VECTORS + vector)]))

    return types.void(panel, right, upcoming, types.intp, factors), generate


def _emit_pairs(builder: Any, loaded: Any, kind: Any, scales: list[Any], zeros: Any) -> list[Any]:
    """Turn one load into the words of a dense panel, with a vector for each pair of inputs."""
    if kind == simd.BFLOAT16:
        return [loaded]
    values = _emit_inputs(builder, loaded, kind, zeros)
    pairs = zip(values[::2], values[1::2], strict=True)
    if not scales:  # bfloat16 holds any value of eight bits exactly
        words = ([builder.bitcast(each, WORDS) for each in pair] for pair in pairs)
        return [builder.or_(builder.lshr(even, WORDS(16)), odd) for even, odd in words]
    order = [lane + side * LANES for lane in range(LANES) for side in range(2)]
    scaled = ([builder.fmul(each, *scales) for each in pair] for pair in pairs)
    merged = (emit_lanes(builder, even, order, odd) for even, odd in scaled)
    return [builder.bitcast(simd.emit_narrow(builder, x, simd.BFLOAT16), WORDS) for x in merged]


def _emit_inputs(builder: Any, loaded: Any, kind: Any, zeros: Any) -> list[Any]:
    """Return a vector of float32 for each input in a load."""
    if kind == simd.E4M3:
        parts = products.emit_parts(builder, loaded, types.float32, kind)
        return [builder.fmul(builder.bitcast(x, FLOATS), FLOATS(products.E4M3_GAIN)) for x in parts]
    if kind == simd.INT8:
        words = builder.sext(loaded, WORDS)
        integers = [builder.ashr(builder.shl(words, WORDS(n)), WORDS(24)) for n in (24, 16)]
    elif kind == simd.E2M1:
        parts = products.emit_parts(builder, loaded, simd.INT16_WORDS, kind)
        raised = (builder.shl(builder.bitcast(x, WORDS), WORDS(n)) for x in parts for n in (16, 0))
        integers = [builder.ashr(x, WORDS(16)) for x in raised]
    else:
        parts = products.emit_parts(builder, loaded, simd.INT8_WORDS, kind)
        shifted = (builder.lshr(x, WORDS(n)) for x in parts for n in range(0, 32, 8))
        integers = [builder.and_(x, WORDS(255)) for x in shifted]
    return [builder.sitofp(builder.sub(x, zeros), FLOATS) for x in integers]
