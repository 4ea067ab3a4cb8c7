"""What a quantised format must tell: which tensors hold a layer, and what they mean."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from torch import Tensor

from stage.api import SetupError
from stage.kernels.quantization import GROUP_MULTIPLE, QuantizedWeight
from stage.loading.fields import RawConfig, invalid, listed, unsupported
from stage.loading.quantized.names import spellings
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
    has_zeros: bool = field(default=False, kw_only=True)  # its config implies zero points

    @property
    def kind(self) -> str:
        """Return the type of the values, as `--quantization` spells it."""
        return f"int{self.bits}"

    @abstractmethod
    def parts(self, outputs: int, inputs: int) -> dict[str, Part]: ...

    @abstractmethod
    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        """Convert tensors whose types and shapes have been checked against `parts`."""

    def bytes(self, outputs: int, inputs: int, scale_bytes: int = 2) -> int:
        """Return a weight's size in memory. No config tells the size of a scale that is a float."""
        groups = self.grid(outputs, inputs)[1]
        return outputs * (inputs * self.bits // 8 + groups * (scale_bytes + self.has_zeros))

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
    """A format gives each layer its scheme: that of its module, or of the first rule that matches.

    A layer that is stored as plain floats is loaded as such, whatever its scheme.
    """

    name: str
    rules: Sequence[tuple[re.Pattern[str], Scheme | None]]
    modules: Mapping[str, Scheme] = field(default_factory=dict)  # each of which covers all it holds
    unquantised: Sequence[re.Pattern[str]] = ()  # for random weights, which have no headers to tell

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys([*(s for _, s in self.rules if s), *self.modules.values()]))

    @property
    def kind(self) -> str:
        return " and ".join(sorted({scheme.kind for scheme in self.schemes}))

    def scheme(self, layer: str) -> Scheme | None:
        """Return a stored layer's scheme. A rule that gives none must match the name on disk."""
        names = spellings(layer)
        modules = (name.rsplit(".", up)[0] for up in range(layer.count(".") + 1) for name in names)
        if module := next(filter(self.modules.__contains__, modules), None):
            return self.modules[module]
        rules = self.rules
        return next((s for rule, s in rules if any(map(rule.match, names if s else [layer]))), None)

    def declared_scheme(self, layer: str) -> Scheme | None:
        """Return the scheme that the config alone gives a layer."""
        names = spellings(layer)
        is_plain = any(pattern.match(name) for pattern in self.unquantised for name in names)
        return None if is_plain else self.scheme(layer)


def scale_part(*shapes: Shape) -> Part:
    return Part(dict.fromkeys(SCALE_TYPES, shapes))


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
