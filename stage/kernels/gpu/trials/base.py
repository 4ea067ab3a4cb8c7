"""What a trial is, and the random inputs that trials share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TypeVar

import torch
from torch import Tensor

from stage.kernels.base import Kernels

# Work only launches kernels, so that a graph can hold it, and gives the same results when repeated.
Work = Callable[[], Sequence[Tensor]]
# A check builds its layers from a set of kernels, and returns work that gives rows of results.
Check = Callable[[Kernels], Work]
Workload = Callable[[], object]
Layer = TypeVar("Layer")

LAUNCHES = 16  # in a timed graph, so that launching the graph counts for little
EPS = 1e-5
HOST = torch.device("cpu")

_FEW_ROWS, _TIMED_ROWS = 64, 4096


@dataclass(frozen=True)
class Trial:
    """How one operation is checked and timed.

    `make_check` draws the inputs, once. The reference and every candidate then get copies of the
    same bits, which two devices would not compute alike.
    """

    operation: str
    candidates: Sequence[object]
    make_check: Callable[[], Check]
    make_workload: Callable[[], Workload] | None = None  # needed if there is a choice
    variant: str = ""  # what else about the model changes the kernel that is checked


class Random:
    """Draws the same values each time, so that no checkpoint can pass or fail a check."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self._dtype = device, dtype
        torch.manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self._dtype, device=self.device)

    def bytes(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, dtype=torch.uint8, device=self.device)


def in_turn(layers: Sequence[Layer], rows: int, call: Callable[[Layer], object]) -> Workload:
    """Call the model's layers in turn, so that weights come from memory and not from the cache.

    With many rows, a few calls take long enough.
    """
    count = max(len(layers), LAUNCHES) if rows <= _FEW_ROWS else max(2, _TIMED_ROWS // rows)
    turns = list(islice(cycle(layers), count))

    def workload() -> None:
        for layer in turns:
            call(layer)

    return workload
