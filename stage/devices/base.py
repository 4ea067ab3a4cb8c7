"""The interfaces of a device, its streams and their events."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum, auto
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.cache.sizing import MemoryNeeds
from stage.collectives import Collectives
from stage.kernels.base import Kernels, ModelShape
from stage.settings import StageSettings

Column = NDArray[Any]
Outputs = list[list[Any]]  # a program's output tensors, each converted to nested lists

NO_ATTENTION = np.zeros(0, np.int32)


class Call(NamedTuple):
    """A call is a program and its arguments, passed as tensors: `attn_metadata`, then `columns`.

    A program reads no value on the host, and nothing but its arguments may differ between calls.
    """

    program: Callable[..., Sequence[Tensor]]
    attn_metadata: NDArray[np.int32]  # the only argument whose size a graph does not fix
    columns: Sequence[Column]
    options: Mapping[str, int] = {}  # keyword arguments, for whose values a graph is captured


class Table(IntEnum):
    """The host keeps these tables on the device up to date. Each has its way to be written."""

    PAGE_TABLES = auto()  # cells are assigned
    MASKS = auto()  # rows are assigned
    COUNTS = auto()  # cells are added to
    SLOT_COUNTS = auto()  # one slot's row is cleared, and then its cells are added to
    SLOT_BIASES = auto()  # likewise


class Write(NamedTuple):
    """A write changes a table. It is so small that it needs no graph."""

    table: Table
    indices: NDArray[np.int64]
    values: Column
    slot: int = 0


class Event(Protocol):
    """An event marks a point in a stream, as a CUDA event does."""

    def query(self) -> bool: ...

    def synchronize(self) -> None:
        """Wait until the calls before this event have run."""


class Stream(Protocol):
    """A stream runs calls in the order of their submission."""

    buckets: Sequence[int]  # the row counts for which calls should be captured, in ascending order

    def padded(self, rows: int) -> int:
        """Return the row count to which a call with this many rows must be padded."""

    def capture(self, call: Call) -> None:
        """Speed up later calls with the same program, options and shapes. This may run the call."""

    def run(self, call: Call) -> Outputs:
        """Submit a call. Its outputs may stay empty until the next event has been synchronized."""

    def record_event(self) -> Event: ...


class Device(Protocol):
    name: Literal["cpu", "cuda"]
    probe_rows: int  # a row count at which a pass is bound by arithmetic, not by reading weights

    def is_large(self) -> bool:
        """Return whether the device has the memory and the speed to gain from longer chunks."""

    def fastest_dtype(self) -> Literal["bfloat16", "float32"]: ...

    def kernels(self, dtype: torch.dtype) -> Kernels: ...

    def tune(
        self, kernels: Kernels, shape: ModelShape, budget_s: float | None, ranks: Collectives
    ) -> None:
        """Choose among the kernels' candidates for the loaded model, or raise `SetupError`.

        All ranks get the same choices, since their residual streams must not differ by a bit.
        """

    def compile(self, trial: Callable[[], object], report: Callable[[int, int], None]) -> None:
        """Compile the kernels that `trial` would, and report (done, total), if that saves time."""

    def size_kv_pool(self, settings: StageSettings, needs: MemoryNeeds) -> StageSettings:
        """Return the settings with the pool's size filled in, or raise `SetupError`."""

    def profile_memory(self, trial: Callable[[], object]) -> None:
        """Measure the peak memory of a trial run with no KV pool, if `size_kv_pool` needs it."""

    def create_stream(self, max_rows: int) -> Stream: ...

    def set_threads(self, own: int, permits: Sequence[memoryview] = ()) -> None:
        """Give the calling thread's work `own` CPU threads, and one more for each permit.

        A permit is a byte in shared memory. Its thread should stop work when that becomes 0.
        """

    def attach(self) -> None:
        """Let the calling thread use the device's memory."""

    def attach_for_copies(self) -> None:
        """Let the calling thread copy from and to the device, without waiting for its batches."""

    def host_memory(self, size: int) -> Tensor:
        """Return bytes of the host that the device copies from and to at full speed."""
