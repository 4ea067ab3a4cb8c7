"""How weights lie in the GPU's memory, and how a kernel loads a block of them.

Low-bit weights stay narrow, and are widened in registers. A *lane* is a row of a weight as a kernel
counts them: in a gated weight, the rows of gate and of up alternate.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.gpu.eight_bits import biased, widen
from stage.kernels.gpu.jit import cdiv, helper, kernel
from stage.kernels.quantization import FP8, QuantizedWeight, Weight

_LOOKUP_ROWS, _LOOKUP_INPUTS = 4, 512  # of one program


class Format(NamedTuple):
    """All that changes the kernel for a low-bit weight."""

    is_fp8: bool
    bits: int
    group_size: int | None  # None if a row has one scale
    scale_dtype: torch.dtype
    has_zeros: bool
    is_reordered: bool

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Format":
        is_grouped = weight.group_size < weight.shape[1]
        return cls(
            is_fp8=weight.values.dtype == FP8,
            bits=weight.bits,
            group_size=weight.group_size if is_grouped else None,
            scale_dtype=weight.scales.dtype,
            has_zeros=weight.zeros is not None,
            is_reordered=is_grouped and weight.input_order is not None,
        )

    def __str__(self) -> str:
        values = "reordered " * self.is_reordered + ("FP8" if self.is_fp8 else f"int{self.bits}")
        scales = f"{str(self.scale_dtype).removeprefix('torch.')} scales"
        return f"{values} ({scales}{' and zeros' * self.has_zeros} by {self.group_size or 'row'})"


class Tensors(NamedTuple):
    """For experts, each has one more dimension in front."""

    elements: Tensor  # [outputs, inputs] in the kernels' dtype, or bytes, in the inputs' order
    scales: Tensor | None = None  # [groups, lanes], so that those of a block are neighbours
    zeros: Tensor | None = None  # likewise
    groups: Tensor | None = None  # int32 [inputs]: the group of each, if they are reordered


@dataclass(frozen=True, eq=False)
class DeviceWeight:
    """One weight, or a stack with one for each expert."""

    tensors: Tensors
    format: Format | None  # None unless it has low bits

    @classmethod
    def upload(
        cls, weight: Weight, is_gated: bool, device: torch.device, dtype: torch.dtype
    ) -> "DeviceWeight":
        if isinstance(weight, Tensor):
            return cls(Tensors(weight.to(device, dtype)), None)
        form, groups = Format.of(weight), None
        values, scales = weight.values.view(torch.uint8).to(device), weight.scales.to(device)
        if form.is_fp8:  # a kernel widens a NaN to a number, so the row's scales take its place
            scales = scales.masked_fill((values | 128).amax(dim=1, keepdim=True) == 255, torch.nan)
        if weight.input_order is not None:
            # Gathering the inputs instead would take a launch, or a load for each element.
            columns = weight.input_order.to(device).argsort()
            values = replace(weight, values=values).unpacked()[:, columns]
            values = values if form.bits == 8 else values[:, ::2] | values[:, 1::2] << 4
            groups = (columns // weight.group_size).int() if form.is_reordered else None

        def by_lane(table: Tensor) -> Tensor:
            halves = table.to(device).reshape(1 + is_gated, -1, table.shape[1])
            return halves.permute(2, 1, 0).flatten(1).contiguous()

        zeros = None if weight.zeros is None else by_lane(weight.zeros)
        return cls(Tensors(values.contiguous(), by_lane(scales), zeros, groups), form)

    @classmethod
    def stacks(
        cls, experts: Iterable[Sequence["DeviceWeight"]], count: int
    ) -> list["DeviceWeight"]:
        """Stack the experts' weights for each matmul, with room for only one expert besides."""
        stacks: list[DeviceWeight] = []
        for expert, own in enumerate(experts):
            stacks = stacks or [weight._empty_stack(count) for weight in own]
            for stack, weight in zip(stacks, own, strict=True):
                assert weight.format == stack.format
                for target, source in zip(stack.tensors, weight.tensors, strict=True):
                    if target is not None and source is not None:
                        target[expert] = source
        return stacks

    def _empty_stack(self, count: int) -> "DeviceWeight":
        values, *rest = self.tensors
        others = (None if each is None else each.new_empty(count, *each.shape) for each in rest)
        return replace(self, tensors=Tensors(values.new_empty(count, *values.shape), *others))

    @property
    def shape(self) -> tuple[int, int]:
        """Return the outputs and the inputs."""
        outputs, width = self.tensors.elements.shape[-2:]
        return outputs, width * 8 // self.format.bits if self.format else width

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors if each is not None)

    @property
    def description(self) -> str:
        return "{} x {}".format(*self.shape) + (f" in {self.format}" if self.format else "")

    @property
    def arguments(self) -> dict[str, object]:
        """Return what a kernel passes on to `load_weights`."""
        assert self.tensors.elements.is_contiguous()
        return {
            "weight": self.tensors,
            "lanes": self.shape[0],
            "inputs": self.shape[1],
            "width": self.tensors.elements.shape[-1],
            "FORMAT": self.format and self.format[:3],
        }

    def lookup(self, tokens: Tensor) -> Tensor:
        """Return these rows as float32."""
        if not self.format:
            return torch.nn.functional.embedding(tokens, self.tensors.elements).float()
        rows, inputs = len(tokens), self.shape[1]
        out = tokens.new_empty(rows, inputs, dtype=torch.float32)
        _lookup[cdiv(rows, _LOOKUP_ROWS), cdiv(inputs, _LOOKUP_INPUTS)](
            *(out, tokens.contiguous(), rows),
            **self.arguments,
            BLOCK_ROWS=_LOOKUP_ROWS,
            BLOCK=_LOOKUP_INPUTS,
        )
        return out


@helper
def load_block(
    rows: tl.tensor, mask: tl.tensor, first: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    column = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + column, mask & (column < width), 0)


@helper
def load_weights(
    weight: tl.tuple,
    expert: tl.tensor,
    lane: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load a column of lanes at `BLOCK` inputs from `first` on. Low bits come as float32.

    `STEP` is 2 for a gated weight. Beyond the last input, the block holds any finite values.
    """
    row = expert * lanes + lane // STEP + lane % STEP * (lanes // STEP)
    rows, is_lane = weight.elements + row.to(tl.int64) * width, lane < lanes
    if FORMAT is None:
        block = load_block(rows, is_lane, first, width, BLOCK)
    else:
        IS_FP8: tl.constexpr = FORMAT[0]
        BITS: tl.constexpr = FORMAT[1]
        GROUP: tl.constexpr = FORMAT[2]
        # An integer and its zero get the same bias, which their difference is free of.
        if BITS == 8:
            stored = load_block(rows, is_lane, first, width, BLOCK)
            block = widen(stored, IS_FP8) if IS_FP8 else biased(stored)
        else:
            pairs = load_block(rows, is_lane, first // 2, width, BLOCK // 2).to(tl.int32)
            block = tl.join(biased(pairs & 15), biased(pairs >> 4))
            block = tl.reshape(block, (lane.shape[0], BLOCK))

        # A scale is loaded once for each span, the most neighbours that always share a group.
        IS_SPANNED: tl.constexpr = GROUP is not None and weight.groups is None
        SPAN: tl.constexpr = min(GROUP & -GROUP, BLOCK) if IS_SPANNED else 1
        if GROUP is None:
            offsets, mask = expert * lanes + lane, is_lane
        else:
            column = first + tl.arange(0, BLOCK // SPAN)[None, :] * SPAN
            if IS_SPANNED:
                group = column // GROUP
            else:
                group = tl.load(weight.groups + expert * inputs + column, column < inputs, 0)
            offsets = (expert * ((inputs + GROUP - 1) // GROUP) + group) * lanes + lane
            mask = is_lane & (column < inputs)

        if weight.zeros is not None:
            zeros = _load_spans(weight.zeros, offsets, mask, SPAN)
            block -= zeros.to(tl.float32) if IS_FP8 else biased(zeros)
        elif not IS_FP8:
            block -= 2**23 + 2 ** (BITS - 1)
        block *= _load_spans(weight.scales, offsets, mask, SPAN).to(tl.float32)
    return block


@helper
def _load_spans(
    table: tl.tensor, offsets: tl.tensor, mask: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """Load a scale or a zero for each lane and span, and return it for each input of the span."""
    if SPAN == 1:
        entries = tl.load(table + offsets, mask, 0)
    else:
        # Triton fetches ahead only loads of at least 4 bytes, so an entry comes with its word.
        BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
        words = tl.load(table.to(tl.pointer_type(tl.int32)) + offsets // (32 // BITS), mask, 0)
        words >>= (offsets % (32 // BITS) * BITS).to(tl.int32)
        entries = words.to(tl.core.get_int_dtype(BITS, signed=True))
        entries = entries.to(table.dtype.element_ty, bitcast=True)
        LANES: tl.constexpr = offsets.shape[0]
        SPANS: tl.constexpr = offsets.shape[1]
        if SPANS > 1:  # or else it broadcasts
            entries = tl.broadcast_to(entries[:, :, None], (LANES, SPANS, SPAN))
            entries = tl.reshape(entries, (LANES, SPANS * SPAN))
    return entries


@kernel
def _lookup(
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    weight: tl.tuple,
    lanes: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token, first = tl.load(tokens + row, row < rows, 0), tl.program_id(1) * BLOCK
    block = load_weights(weight, 0, token, first, lanes, inputs, width, FORMAT, 1, BLOCK)
    column = first + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row * inputs + column, block, (row < rows) & (column < inputs))
