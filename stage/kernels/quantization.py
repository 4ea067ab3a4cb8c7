"""The one representation of low-bit weights, and how values are rounded to eight bits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu  # a power of two
FP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
EIGHT_BIT_TYPES = {"int8": torch.int8, "fp8": FP8}
LARGEST = {torch.int8: 127.0, FP8: 448.0}
_BLOCK_ROWS = 1024  # a multiple of the width of any CPU's panels
GROUP_MULTIPLE = 8  # of inputs, since no kernel changes its scale within a load


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An [outputs, inputs] weight, each of whose elements is (value - zero) * scale.

    A row has a scale and a zero for each group of `group_size` neighbouring columns, of which the
    last may be partial. A format's scale for several rows is repeated for each.

    Scales of one byte mean FP4, whose values index `FP4_VALUES` and whose groups have 8, 16 or 32
    columns. They are `E8M0` in MXFP4. In NVFP4 they are `FP8`, and `row_scales` multiply too.
    """

    values: Tensor  # FP8, or uint8. At 4 bits, a byte holds an even column and above it the next.
    scales: Tensor  # [outputs, groups], in float32, bfloat16, float16 or one byte
    group_size: int  # a multiple of `GROUP_MULTIPLE`, or else all the inputs
    bits: int = 8
    zeros: Tensor | None = None  # uint8, shaped as `scales`; without them, all are `default_zero`
    input_order: Tensor | None = None  # int32: column j multiplies the input `input_order[j]`
    allows_fp8_inputs: bool = False  # its checkpoint declares activations that are rounded to FP8
    row_scales: Tensor | None = None  # [outputs, 1], in float32

    @property
    def is_fp4(self) -> bool:
        return self.scales.itemsize == 1

    @property
    def shape(self) -> tuple[int, int]:
        outputs, width = self.values.shape
        return outputs, width * 8 // self.bits

    @property
    def default_zero(self) -> int:
        return 0 if self.values.dtype == FP8 or self.is_fp4 else 1 << (self.bits - 1)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor | slice) -> "QuantizedWeight":
        """Select or reorder outputs, as indexing a plain weight does."""
        values = self.values.view(torch.uint8)[rows].view(self.values.dtype)
        zeros, own = (None if x is None else x[rows] for x in (self.zeros, self.row_scales))
        return replace(self, values=values, scales=self.scales[rows], zeros=zeros, row_scales=own)

    def columns(self, part: range) -> "QuantizedWeight":
        """Copy one of several equal parts of the columns, without their input order.

        If parts end inside groups, the groups get smaller and repeat their scales, which is exact.
        """
        size = math.gcd(self.group_size, len(part))
        groups = torch.arange(part.start, part.stop, size) // self.group_size
        values = self.values[:, part.start * self.bits // 8 : part.stop * self.bits // 8].clone()
        zeros = None if self.zeros is None else self.zeros[:, groups]
        scales = self.scales[:, groups]
        return replace(
            self, values=values, scales=scales, group_size=size, zeros=zeros, input_order=None
        )

    def unpacked(self) -> Tensor:
        """Return the values with one in each element."""
        if self.bits == 8:
            return self.values
        return torch.stack([self.values & 15, self.values >> 4], dim=2).flatten(1)

    def dequantize(self) -> Tensor:
        """Return the weight in float32, with its columns in the order of the inputs."""
        groups = torch.arange(self.shape[1], device=self.values.device) // self.group_size
        zeros = self.default_zero if self.zeros is None else self.zeros[:, groups]
        values = self.unpacked()
        if self.is_fp4:
            values = torch.tensor(FP4_VALUES, device=values.device)[values.int()]
        weight = (values.float() - zeros) * self.scales.float()[:, groups]
        if self.row_scales is not None:
            weight *= self.row_scales
        return weight if self.input_order is None else weight[:, self.input_order.argsort()]


Weight = Tensor | QuantizedWeight


@dataclass(frozen=True)
class LazyWeight:
    """A weight whose rows are read when they are asked for, since it may be a fifth of a model."""

    rows: range
    read: Callable[[slice], Weight]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> Weight:
        return self.read(slice(self.rows[rows].start, self.rows[rows].stop))


def row_blocks(rows: int) -> list[slice]:
    """Return the blocks in which to read a lazy weight."""
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, rows, _BLOCK_ROWS)]


def quantize_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scale each row by its largest magnitude, and round it to the nearest int8 or FP8.

    Return the values and the float32 scales. A row that is not finite gets a scale that is not.
    """
    x = x.float()
    # CUDA would divide by a plain number by multiplying with its reciprocal, which moves ties.
    scales = x.abs().amax(dim=-1) / x.new_full((1,), LARGEST[dtype])
    scaled = (x / scales[..., None]).nan_to_num(0, 0, 0)
    return (scaled if dtype == FP8 else scaled.round()).to(dtype), scales


def quantize(weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    """Round a weight to int8 or FP8, with a scale for each output."""
    values, scales = quantize_rows(weight, dtype)
    values = values if dtype == FP8 else values.view(torch.uint8) ^ 128
    return QuantizedWeight(values, scales[:, None], group_size=weight.shape[1])


def rounded_to_fp8(x: Tensor, group_size: int) -> Tensor:
    """Return activations in float32, as they are after rounding each group of a row to FP8."""
    values, scales = quantize_rows(torch.unflatten(x, 1, (-1, group_size)), FP8)
    return (values.float() * scales[..., None]).flatten(1)


def widened(weight: Weight) -> Tensor:
    """Return a weight as floats: a plain one as it is, and one of low bits in float32."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def select_rows(weight: Weight, rows: Tensor | None) -> Weight:
    """Return these rows of a weight, which is itself if they are all of them in order."""
    return weight if rows is None or torch.equal(rows, torch.arange(len(weight))) else weight[rows]
