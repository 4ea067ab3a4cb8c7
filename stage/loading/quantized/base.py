"""What a quantised format must tell: which tensors hold a layer, and what they mean."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from torch import Tensor

from stage.api import SetupError
from stage.kernels.quantization import GROUP_MULTIPLE, QuantizedWeight
from stage.loading.fields import RawConfig, invalid, listed, unsupported
from stage.loading.tensors import Shape

ALL = 0  # as a side of a block, the whole side of the weight
ANY_LAYER = re.compile("")
SCALE_TYPES = "F32", "BF16", "F16"

T = TypeVar("T")
Stored = Mapping[str, Tensor]  # a layer's tensors, by the keys of its `Part`s


class Part(NamedTuple):
    """A part is one of the tensors that hold a layer. Its key follows the layer's name."""

    shapes: Mapping[str, Sequence[Shape]]  # those that it may have, for each safetensors type
    is_optional: bool = False
    alias: str | None = None  # another key under which it may be stored


@dataclass(frozen=True)
class Scheme(ABC):
    """A scheme says how one layer is quantised and stored."""

    bits: int
    block: tuple[int, int]  # the outputs and the inputs that share a scale
    # The checkpoint declares that this layer's weights and activations are both FP8.
    allows_fp8_inputs: bool = field(default=False, kw_only=True)

    @property
    def kind(self) -> str:
        """Return the type of the values, as `--quantization` spells it."""
        return f"int{self.bits}"

    @abstractmethod
    def parts(self, outputs: int, inputs: int) -> dict[str, Part]: ...

    @abstractmethod
    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        """Convert tensors whose types and shapes have been checked against `parts`."""

    def group_size(self, inputs: int) -> int:
        return min(self.block[1] or inputs, inputs)

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Return the number of blocks along each side, of which the last may be partial."""
        return -(-outputs // (self.block[0] or outputs)), -(-inputs // self.group_size(inputs))

    def check_fits(self, inputs: int) -> None:
        if (size := self.group_size(inputs)) < inputs and size % GROUP_MULTIPLE:
            raise SetupError(f"its group size {size} is not a multiple of {GROUP_MULTIPLE}")
        if inputs * self.bits % 8:
            raise SetupError(f"its {inputs} inputs of {self.bits} bits do not fill whole bytes")

    def by_output(self, grid: Tensor, outputs: int, inputs: int) -> Tensor:
        """Repeat scales or zeros that several outputs share, so that each output has its own."""
        rows, groups = self.grid(outputs, inputs)
        if grid.numel() == 1:
            return grid.reshape(1, 1).repeat(outputs, groups)
        repeated = grid.reshape(rows, groups).repeat_interleave(self.block[0] or outputs, dim=0)
        return repeated[:outputs]

    def grid_shapes(self, outputs: int, inputs: int) -> list[Shape]:
        """Return the shapes in which a tensor may hold one number for each block."""
        rows, groups = self.grid(outputs, inputs)
        return [(rows, groups), *[(rows,)] * (groups == 1), *[()] * (rows * groups == 1)]

    def __str__(self) -> str:
        rows, columns = self.block
        if columns == ALL:
            return f"{self.kind} by {'tensor' if rows == ALL else 'channel'}"
        if rows == 1:
            return f"{self.kind} with group size {columns}"
        return f"{self.kind} in blocks of {rows} by {columns}"


@dataclass(frozen=True)
class QuantFormat:
    """A format gives each layer the scheme of the first pattern that matches its name.

    A layer that is stored as plain floats is loaded as such, whatever its scheme.
    """

    name: str
    rules: Sequence[tuple[re.Pattern[str], Scheme | None]]

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme for _, scheme in self.rules if scheme]

    @property
    def kind(self) -> str:
        return " and ".join(sorted({scheme.kind for scheme in self.schemes}))

    def scheme(self, layer: str) -> Scheme | None:
        return next((scheme for pattern, scheme in self.rules if pattern.match(layer)), None)


def scale_part(*shapes: Shape, alias: str | None = None) -> Part:
    return Part(dict.fromkeys(SCALE_TYPES, shapes), alias=alias)


def one_of(raw: RawConfig, name: str, choices: Sequence[T], default: T | None = None) -> T:
    value = default if raw.get(name) is None else raw[name]
    for choice in choices:
        if choice == (value.lower() if isinstance(value, str) else value):
            return choice
    raise unsupported(name, value, f"choose a model with one of: {', '.join(map(str, choices))}")


def read_group(raw: RawConfig, name: str = "group_size") -> tuple[int, int]:
    if type(size := raw.get(name)) is not int or (size < 1 and size != -1):
        raise invalid(name, size, "a positive whole number, or -1 for all the inputs")
    return 1, max(size, ALL)


def read_block(raw: RawConfig, name: str) -> tuple[int, int]:
    sides = listed(raw, name) or []
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise invalid(name, raw.get(name), "two positive whole numbers")
    return sides[0], sides[1]


def read_pattern(name: str, expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError) as error:
        raise invalid(name, expression, f"a valid regular expression ({error})") from None
