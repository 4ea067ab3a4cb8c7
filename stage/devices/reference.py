"""The CPU with the reference kernels. A call is done by the time that it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from stage.cache import sizing
from stage.collectives import Collectives
from stage.devices.base import Call, Event, Outputs, Stream
from stage.kernels.base import Kernels, ModelShape
from stage.kernels.reference import ReferenceKernels
from stage.settings import StageSettings


@dataclass
class ReferenceDevice:
    memory: int
    name: Literal["cpu", "cuda"] = "cpu"
    probe_rows: int = 32

    def is_large(self) -> bool:
        return False

    def fastest_dtype(self) -> Literal["bfloat16", "float32"]:
        return "float32"

    def kernels(self, dtype: torch.dtype) -> Kernels:
        return ReferenceKernels(dtype)

    def tune(
        self, kernels: Kernels, shape: ModelShape, budget_s: float | None, ranks: Collectives
    ) -> None:
        """Do nothing, since a CPU has one kernel for each operation."""

    def compile(self, trial: Callable[[], object], report: Callable[[int, int], None]) -> None:
        """Do nothing, since torch has its kernels already."""

    def size_kv_pool(self, settings: StageSettings, needs: sizing.MemoryNeeds) -> StageSettings:
        return sizing.fit_host(settings, needs, self.memory)

    def profile_memory(self, trial: Callable[[], object]) -> None:
        """Do nothing, since `sizing.OVERHEAD` covers the memory that a CPU needs to run."""

    def create_stream(self, max_rows: int) -> Stream:
        return _SyncStream()

    def set_threads(self, own: int, permits: Sequence[memoryview] = ()) -> None:
        torch.set_num_threads(own + len(permits))

    def attach(self) -> None:
        """Do nothing, since every thread can already use host memory."""

    def attach_for_copies(self) -> None:
        """Do nothing, for the same reason."""

    def host_memory(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)


class _SyncStream:
    """This stream runs each call at once, so it also serves as an event that is always complete."""

    buckets: Sequence[int] = ()

    def padded(self, rows: int) -> int:
        return rows

    def capture(self, call: Call) -> None:
        """Do nothing, since this stream has no graphs."""

    def run(self, call: Call) -> Outputs:
        arguments = map(torch.from_numpy, (call.attn_metadata, *call.columns))
        return [output.tolist() for output in call.program(*arguments, **call.options)]

    def record_event(self) -> Event:
        return self

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Do nothing, since every call has already run."""
