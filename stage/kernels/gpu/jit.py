"""How kernels are declared and launched. Upper-case parameters are compiled in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from stage.api import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
INFINITY = tl.constexpr(float("inf"))
BLOCK_ELEMENTS = 4096  # for one program of a kernel that only streams through memory

Decorator = Callable[[Callable[..., Any]], Any]
helper: Decorator = triton.jit
# Triton would compile again whenever one of these became 1 or a multiple of 16.
kernel: Decorator = triton.jit(
    do_not_specialize=[
        "rows",
        "first_row",
        "layer",
        "layers",
        "vectors",
        "num_parts",
        "window",
        "header",
        "max_pages",
        "first",
        "lanes",
    ]
)

Candidate = TypeVar("Candidate")
Whole = TypeVar("Whole", int, NDArray[Any])


@dataclass
class LaunchContext:
    """What every launch needs to know about the card, and the candidates chosen for it."""

    device: torch.device
    processors: int  # its streaming multiprocessors
    capability: tuple[int, int]
    choices: dict[str, object] = field(default_factory=dict)  # by the name of the operation
    counters: Tensor = field(init=False)  # for programs to count arrivals; zero between kernels

    def __post_init__(self) -> None:
        self.counters = torch.zeros(2**16, dtype=torch.int32, device=self.device)

    @property
    def has_pdl(self) -> bool:
        """With programmatic dependent launch, a kernel may start before the last has ended."""
        return self.capability >= (9, 0)

    @property
    def has_large_tiles(self) -> bool:
        """Hopper and the large Blackwells give a program 227 KB of shared memory, and others 99."""
        return self.capability[0] in (9, 10)

    def chosen(self, operation: str, candidates: Sequence[Candidate]) -> Candidate:
        return cast("Candidate", self.choices.get(operation, candidates[0]))


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def cdiv(total: Whole, size: Whole | int) -> Whole:
    quotient: Whole = -(-total // size)
    return quotient
