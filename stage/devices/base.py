"""What every device provides."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.cache.sizing import MemoryNeeds
from stage.kernels.base import Kernels
from stage.settings import StageSettings

Column = NDArray[Any]
Outputs = list[list[Any]]  # of a program, each as nested lists


class Call(NamedTuple):
    """A program with its arguments, which it gets as tensors: the plan, and then the columns.

    A program reads no value on the host, and nothing but its arguments may differ between calls.
    """

    program: Callable[..., Sequence[Tensor]]
    attn_metadata: NDArray[
        np.int32
    ]  # of its attention; the one argument whose size a graph does not fix
    columns: Sequence[Column]


class Event(Protocol):
    """A point in a queue."""

    def query(self) -> bool: ...

    def synchronize(self) -> None:
        """Until the calls before it have run, and their outputs are filled in."""


class Stream(Protocol):
    """Runs calls in order."""

    @property
    def buckets(self) -> Sequence[int]:
        """The numbers of rows for which to `capture` calls, from the least up."""

    def padded(self, rows: int) -> int:
        """The rows that a call should have in order to carry these."""

    def capture(self, call: Call) -> None:
        """Make calls of this program with columns of these shapes faster. It may run the call."""

    def run(self, call: Call) -> Outputs:
        """The list may stay empty until the next mark has been waited for."""

    def record_event(self) -> Event: ...


class Device(Protocol):
    @property
    def name(self) -> Literal["cpu", "cuda"]: ...

    @property
    def probe_rows(self) -> int:
        """Enough for a pass to wait for arithmetic rather than for its weights."""

    def fastest_dtype(self) -> Literal["bfloat16", "float32"]: ...

    def kernels(self, dtype: torch.dtype) -> Kernels: ...

    def size_kv_pool(self, settings: StageSettings, needs: MemoryNeeds) -> StageSettings:
        """With the pool's size filled in, or a `SetupError` with the numbers."""

    def profile_memory(self, trial: Callable[[], object]) -> None:
        """Learn for `size_kv_pool` what running takes, if that is not known, from a trial with no pool."""

    def create_stream(self, max_rows: int) -> Stream: ...

    def set_num_threads(self, count: int) -> None:
        """Of the host, for this thread's work from now on."""

    def attach(self) -> None:
        """Let the calling thread use the device's memory."""
