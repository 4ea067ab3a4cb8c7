"""Packs weights once, at load time, into *panels*: one tile wide, and to be read sequentially.

Decoding is bound by the bytes of weights that it reads, so weights are never widened in memory.
That holds for a 16-bit checkpoint that is served in float32 too.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stage.kernels.cpu.memory import Arena
from stage.kernels.cpu.primitives import amx
from stage.kernels.cpu.primitives.jit import Array, array
from stage.kernels.cpu.primitives.operands import COLUMNS
from stage.kernels.cpu.primitives.products import (
    FOUR_INT8,
    INPUTS_PER_WORD,
    TWO_INT16,
    interleaved,
    left_type,
)
from stage.kernels.cpu.primitives.vector import WIDE
from stage.kernels.quantization import QuantizedWeight, Weight

# The most inputs for which integer activations have one scale. In int8, one for all of a token's
# costs 3% in perplexity, since a few are far larger than the rest. In int16, the limit is that
# their products with weights of up to 128 must add up in 32 bits.
_LONGEST_STRETCH = {FOUR_INT8: 64, TWO_INT16: 512}
_PACKED_AT_ONCE = 2**20  # elements, so that packing needs little memory


class PanelArrays(NamedTuple):
    """Panels as kernels take them. Each array's first index is the panel."""

    values: Array  # [panels, rows, a row's elements]
    group_scales: Array | None  # [panels, groups, COLUMNS]
    zeros: Array | None  # likewise
    column_scales: Array | None  # [panels, 1, COLUMNS]: those of a single group, or of whole rows
    biases: Array | None  # likewise
    successor: Array  # from `Arena.link`
    row_inputs: int
    stretch_rows: int  # the rows that are summed before a scale applies
    stretch_words: int  # the elements of the left operand that they multiply
    group_stretches: int
    stretch_groups: int  # more than one only in FP4, whose tile scales each group by itself


def _integer_stretch(weight: QuantizedWeight, left: torch.dtype) -> int:
    """Return the longest stretch that divides a group, since each ends in a stop to scale."""
    inputs, longest = weight.shape[1], _LONGEST_STRETCH[left]
    if left == TWO_INT16 and weight.bits == 8 and weight.zeros is not None:
        longest //= 2  # such a weight may be 255 from its zero point
    has_stops = weight.group_size < inputs and not weight.is_fp4
    group = weight.group_size if has_stops else inputs + -inputs % WIDE
    step = math.gcd(group, WIDE)
    return max(length for length in range(step, longest + 1, step) if group % length == 0)


class Panels:
    """The weights of one matmul, or of the same matmul of several experts, end to end.

    A gated panel has half its columns from the gate, and the matching ones from up.
    """

    def __init__(
        self,
        like: Weight,
        count: int,
        is_gated: bool,
        dtype: torch.dtype,
        arena: Arena,
        rows: int = 0,
    ) -> None:
        """A weight has as many rows as `like`, unless `rows` is given."""
        rows, self.inputs, halves = rows or len(like), like.shape[1], 1 + is_gated
        self.outputs, width = rows // halves, COLUMNS // halves
        self.each = -(-self.outputs // width)  # the panels of one matmul
        columns = torch.arange(self.each * width).clamp(max=self.outputs - 1).view(-1, 1, width)
        self._columns = columns + self.outputs * torch.arange(halves)[:, None]
        if isinstance(like, Tensor):
            stays_narrow = dtype == torch.float32 and like.itemsize < dtype.itemsize
            stored, self._bits, self._group = like.dtype if stays_narrow else dtype, 8, self.inputs
        else:
            stored, self._bits, self._group = like.values.dtype, like.bits, like.group_size
        # FP4 is signed, as both sides of a product of int16 are. A column's row is a whole word.
        self._is_fp4 = isinstance(like, QuantizedWeight) and like.is_fp4
        self.left = TWO_INT16 if self._is_fp4 else left_type(dtype, stored)
        steps = 4 if self._is_fp4 else interleaved(stored, self.left)
        self._row_inputs = row_inputs = steps * 8 // self._bits

        # A *stretch* of inputs has one scale on the left, and except in FP4 on the right too.
        groups = -(-self.inputs // self._group)
        self.stretch = self._group if groups > 1 else self.inputs + -self.inputs % amx.STEP
        if self.left in INPUTS_PER_WORD:
            assert isinstance(like, QuantizedWeight)
            self.stretch = _integer_stretch(like, self.left)
        self.depth = self.inputs + -self.inputs % self.stretch
        self._stretch_rows, panels = self.stretch // row_inputs, count * self.each
        self._values = arena.allocate((panels, self.depth // row_inputs, COLUMNS, steps), stored)
        self._arena, self._successor = arena, arena.link(self._values[: self.each])

        self._scales = self._zeros = self._row_scales = self.orders = None
        if isinstance(like, QuantizedWeight):
            groups = self.depth // self._group if self._is_fp4 else groups
            self._scales = arena.allocate((panels, groups, COLUMNS), like.scales.dtype)
            if like.zeros is not None:
                self._zeros = arena.allocate((panels, groups, COLUMNS), torch.uint8)
            if like.row_scales is not None:
                self._row_scales = arena.allocate((panels, 1, COLUMNS), torch.float32)
            if like.input_order is not None:
                self.orders = arena.allocate((count, self.inputs), torch.int32)

    def store(self, index: int, weight: Weight, first_row: int = 0) -> None:
        """Store a whole weight, or some rows of one that is not gated, which begin a panel."""
        step, begin = max(1, _PACKED_AT_ONCE // (COLUMNS * self.depth)), first_row // COLUMNS
        end = min(self.each, -(-(first_row + len(weight)) // COLUMNS))
        for first in range(begin, end, step):
            columns = self._columns[first : min(first + step, end)]
            start, part = index * self.each + first, weight[columns.flatten() - first_row]
            panels = slice(start, start + len(columns))
            self._store_values(self._values[panels], part)
            if isinstance(part, QuantizedWeight):
                tables = part.scales, part.zeros, part.row_scales
                for stored, given in zip(self._tables, tables, strict=True):
                    if stored is not None and given is not None:
                        stored[panels, : given.shape[1]] = given.view(len(columns), COLUMNS, -1).mT
        if self.orders is not None:
            assert isinstance(weight, QuantizedWeight) and weight.input_order is not None
            self.orders[index] = weight.input_order

    def arrays(self, bias: Tensor | None) -> PanelArrays:
        values = array(self._values.flatten(2))
        if self._is_fp4:
            values = values.view(np.float64)
        elif self._values.dtype == torch.uint8:
            values = values.view(np.int64 if self._bits == 8 else np.uint64)
        scales, zeros, row_scales = (None if x is None else array(x) for x in self._tables)
        is_grouped = self._group < self.inputs or zeros is not None or self._is_fp4
        if bias is not None:
            bias = self._arena.keep(bias[..., self._columns].view(-1, 1, COLUMNS), torch.float32)
        return PanelArrays(
            values,
            scales if is_grouped else None,
            zeros,
            row_scales if is_grouped else scales,
            None if bias is None else array(bias),
            self._successor,
            self._row_inputs,
            self._stretch_rows,
            self.stretch // INPUTS_PER_WORD.get(self.left, 1),
            -(-self._group // self.stretch),
            self.stretch // self._group if self._is_fp4 else 1,
        )

    def rows(self, indices: Tensor) -> Tensor:
        """Return rows of a single weight that is not gated, in float32."""
        at = indices // COLUMNS, slice(None), indices % COLUMNS
        if self._scales is None:
            return self._values[at].flatten(1)[:, : self.inputs].float()
        values = self._values.view(torch.uint8)[at]
        if self._is_fp4:
            values = _paired(values.contiguous()).view(torch.uint8)
        elif self._bits == 4:
            values = torch.cat([values & 15, values >> 4], dim=2).flatten(1)
            values = values[:, 0::2] | values[:, 1::2] << 4
        values = values.flatten(1)[:, : self.inputs * self._bits // 8].view(self._values.dtype)
        zeros, own = (None if x is None else x[at] for x in (self._zeros, self._row_scales))
        order = None if self.orders is None else self.orders[0]
        form = self._group, self._bits, zeros, order
        return QuantizedWeight(values, self._scales[at], *form, row_scales=own).dequantize()

    @property
    def _tables(self) -> tuple[Tensor | None, ...]:
        return self._scales, self._zeros, self._row_scales

    def _store_values(self, panels: Tensor, weight: Weight) -> None:
        """At 4 bits, a column's bytes in a row hold some inputs, and above them as many more."""
        if isinstance(weight, QuantizedWeight):
            if weight.is_fp4:
                words = _paired(functional.pad(weight.values, (0, (self.depth - self.inputs) // 2)))
                panels.view(torch.int32)[..., 0] = words.view(len(panels), COLUMNS, -1).mT
                return
            panels, weight = panels.view(torch.uint8), weight.unpacked().view(torch.uint8)
        weight = functional.pad(weight, (0, self.depth - self.inputs))
        weight = weight.view(len(panels), COLUMNS, panels.shape[1], -1)
        if self._bits == 4:
            low, high = weight.chunk(2, dim=3)
            weight = low | high << 4
        panels.copy_(weight.transpose(1, 2))


def _paired(values: Tensor) -> Tensor:
    """Return words of FP4 in which neighbouring inputs lie 16 bits apart, or undo that."""
    words = values.view(torch.int32)
    swapped = (words ^ words >> 12) & 0xF0F0
    return words ^ swapped ^ swapped << 12
