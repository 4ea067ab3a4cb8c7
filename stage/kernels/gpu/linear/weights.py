"""How weights lie in the GPU's memory. Low-bit weights stay narrow there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stage.kernels.quantization import FP8, QuantizedWeight, Weight
from stage.kernels.weight_memory import WeightMemory

INT4_RUN = 32  # the neighbouring inputs whose four bits are shuffled within four words
TABLE_MULTIPLE = 4  # of outputs, to which scales and zeros are padded


class Format(NamedTuple):
    """All that changes the kernels for a low-bit weight."""

    is_fp8: bool
    bits: int
    group_size: int | None  # None if a row has one scale
    is_fp4: bool
    scale_dtype: torch.dtype
    has_zeros: bool
    is_reordered: bool
    allows_fp8_inputs: bool

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Format":
        is_grouped = weight.group_size < weight.shape[1] or weight.is_fp4
        return cls(
            is_fp8=weight.values.dtype == FP8,
            bits=weight.bits,
            group_size=weight.group_size if is_grouped else None,
            is_fp4=weight.is_fp4,
            scale_dtype=weight.scales.dtype,
            has_zeros=weight.zeros is not None,
            is_reordered=weight.input_order is not None,
            allows_fp8_inputs=weight.allows_fp8_inputs,
        )

    def __str__(self) -> str:
        kind = "FP" if self.is_fp8 or self.is_fp4 else "int"
        values = f"{'reordered ' * self.is_reordered}{kind}{self.bits}"
        scales = f"{str(self.scale_dtype).removeprefix('torch.')} scales"
        scales += f"{' and zeros' * self.has_zeros} by {self.group_size or 'row'}"
        return f"{values} ({scales}{', for FP8 inputs' * self.allows_fp8_inputs})"


class Tensors(NamedTuple):
    """The tensors of a weight. For experts, each has one more dimension in front."""

    elements: Tensor  # a row for each output: the kernels' dtype, bytes, or words of 4 bits
    scales: Tensor | None = None  # [groups, outputs], so that those of a block are neighbours
    zeros: Tensor | None = None  # likewise, and in the upper bits of their bytes
    input_order: Tensor | None = None  # int32: the input that each column multiplies
    row_scales: Tensor | None = None  # of NVFP4, whose other scales are bytes, as MXFP4's are


class Sizes(NamedTuple):
    outputs: int  # a gated weight has those of gate, and then those of up
    inputs: int
    row_elements: int
    group_entries: int  # in a table of scales or zeros


@dataclass(frozen=True, eq=False)
class DeviceWeight:
    """One weight, or a stack with one for each expert."""

    tensors: Tensors
    shape: tuple[int, int]  # the outputs and the inputs
    format: Format | None = None  # None unless it has low bits

    @classmethod
    def upload(cls, weight: Weight, memory: WeightMemory, dtype: torch.dtype) -> "DeviceWeight":
        shape, device = (weight.shape[0], weight.shape[1]), memory.device
        if isinstance(weight, Tensor):
            return cls(Tensors(memory.keep(weight, dtype)), shape)
        form = Format.of(weight)
        values, scales = weight.values.view(torch.uint8).to(device), weight.scales.to(device)
        if form.is_fp8:  # a kernel may widen a NaN to a number, so the row's scales take its place
            scales = scales.masked_fill((values | 128).amax(dim=1, keepdim=True) == 255, torch.nan)
        zeros = None if weight.zeros is None else weight.zeros.to(device) << 8 - form.bits
        tensors = Tensors(
            elements=memory.keep(_in_words(values) if form.bits == 4 else values),
            scales=memory.keep(_by_group(scales.view(torch.uint8) if form.is_fp4 else scales)),
            zeros=None if zeros is None else memory.keep(_by_group(zeros)),
            input_order=memory.keep_any(weight.input_order),
            row_scales=memory.keep_any(weight.row_scales),
        )
        return cls(tensors, shape, form)

    @classmethod
    def stacks(
        cls, experts: Iterable[Sequence["DeviceWeight"]], count: int, memory: WeightMemory
    ) -> list["DeviceWeight"]:
        """Stack the experts' weights for each matmul, with room for only one expert besides."""
        stacks: list[DeviceWeight] = []
        for expert, own in enumerate(experts):
            stacks = stacks or [weight._empty_stack(count, memory) for weight in own]
            for stack, weight in zip(stacks, own, strict=True):
                assert weight.format == stack.format
                for target, source in zip(stack.tensors, weight.tensors, strict=True):
                    if target is not None and source is not None:
                        target[expert] = source
        return stacks

    def _empty_stack(self, count: int, memory: WeightMemory) -> "DeviceWeight":
        stacks = (
            None if each is None else memory.allocate((count, *each.shape), each.dtype)
            for each in self.tensors
        )
        return replace(self, tensors=Tensors._make(stacks))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors if each is not None)

    @property
    def description(self) -> str:
        return "{} x {}".format(*self.shape) + (f" in {self.format}" if self.format else "")

    @property
    def arguments(self) -> dict[str, object]:
        """Return what a kernel passes on to the functions of `blocks`."""
        (outputs, inputs), elements = self.shape, self.tensors.elements
        sizes = Sizes(outputs, inputs, elements.shape[-1], outputs + -outputs % TABLE_MULTIPLE)
        return {"weight": self.tensors, "sizes": sizes, "FORMAT": self.format and self.format[:4]}


def _by_group(table: Tensor) -> Tensor:
    """Transpose scales or zeros, and pad them so that those of each group begin with a word."""
    return functional.pad(table.T, (0, -len(table) % TABLE_MULTIPLE)).contiguous()


def _in_words(pairs: Tensor) -> Tensor:
    """Repack 4 bits so that each thread of a tensor core finds its own weights in one word.

    Of a run of 32 inputs, thread t of four multiplies the pairs that begin at 2t, 2t + 8, 2t + 16
    and 2t + 24. Its word has their first members in its lower half, and the others in its upper.
    """
    runs = functional.pad(pairs, (0, -pairs.shape[1] % (INT4_RUN // 2))).view(len(pairs), -1, 4, 4)
    even, odd = runs[:, :, 0::2].mT, runs[:, :, 1::2].mT  # of each thread's four pairs
    halves = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 240], dim=3)
    return halves.flatten(1).view(torch.int32)
