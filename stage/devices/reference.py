"""The CPU with the reference kernels. A call is done by the time that it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from stage.cache import sizing
from stage.devices.base import Call, Mark, Outputs, Queue
from stage.kernels.base import Kernels
from stage.kernels.reference import ReferenceKernels
from stage.settings import StageSettings


@dataclass(frozen=True)
class Host:
    memory: int
    name: Literal["cpu"] = "cpu"
    probe_rows: int = 32

    def fastest_dtype(self) -> Literal["bfloat16", "float32"]:
        return "float32"

    def kernels(self, dtype: torch.dtype) -> Kernels:
        return ReferenceKernels(dtype)

    def fit(self, settings: StageSettings, needs: sizing.Needs) -> StageSettings:
        return sizing.fit_host(settings, needs, self.memory)

    def measure(self, trial: Callable[[], object]) -> None:
        """`sizing.OVERHEAD` covers it."""

    def queue(self, most_rows: int) -> Queue:
        return _AtOnce()

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def attach(self) -> None:
        """Every thread can."""


class _AtOnce:
    """A queue that is always empty, and so its own mark."""

    buckets = ()

    def padded(self, rows: int) -> int:
        return rows

    def prepare(self, call: Call) -> None:
        """With no buckets, there is nothing to prepare."""

    def run(self, call: Call) -> Outputs:
        arguments = map(torch.from_numpy, (call.plan, *call.columns))
        return [output.tolist() for output in call.program(*arguments)]

    def mark(self) -> Mark:
        return self

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        """Every call has run."""
