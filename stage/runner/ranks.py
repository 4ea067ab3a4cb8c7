"""Keeps a worker's ranks in step. Rank 0 broadcasts what it does to its device; the rest repeat it.

Every batch ends with a barrier. So once rank 0 sees one end, no rank still writes to
its pages, and they may be offered to a peer or be given to an import.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from stage.collectives import Collectives
from stage.devices.base import NO_ATTENTION, Call, Column, Event, Outputs, Stream
from stage.loading.adapter_files import AdapterFiles
from stage.runner.programs import Program, Programs
from stage.scheduler.sources.copier import CopyEnded
from stage.tiers.group_copier import CancelCopy, StartDiskCopy, StartHostCopy
from stage.tiers.rank_copier import RankCopier


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    content: bytearray

    @classmethod
    def of(cls, column: Column) -> Self:
        return cls(column.dtype.str, column.shape, bytearray(column.tobytes()))

    def to_numpy(self) -> Column:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class RunCall:
    program: Program
    arrays: list[Array]  # the attention metadata, and then the columns
    options: dict[str, int | bool]


@dataclass(frozen=True)
class RecordEvent:
    pass


@dataclass(frozen=True)
class Overwrite:
    folder: str  # of the new weights


@dataclass(frozen=True)
class DropAdapter:
    id: int


Change = Overwrite | AdapterFiles | DropAdapter  # of what a rank serves

MESSAGES = (
    *(RunCall, RecordEvent, StartHostCopy, StartDiskCopy, CancelCopy, CopyEnded),
    *(Overwrite, AdapterFiles, DropAdapter),
)


class Primary:
    """The primary is rank 0's `Stream`."""

    def __init__(self, programs: Programs, stream: Stream, collectives: Collectives) -> None:
        self.buckets, self.padded, self.capture = stream.buckets, stream.padded, stream.capture
        self._stream, self._broadcast = stream, collectives.broadcast
        self._barrier = Call(programs.barrier, NO_ATTENTION, [np.zeros(1, np.float32)])

    def run(self, call: Call) -> Outputs:
        arrays = list(map(Array.of, (call.attn_metadata, *call.columns)))
        self._broadcast(RunCall(Program(call.program.__name__), arrays, dict(call.options)))
        return self._stream.run(call)

    def record_event(self) -> Event:
        self.run(self._barrier)
        self._broadcast(RecordEvent())
        return self._stream.record_event()


class Secondary:
    """A secondary is any other rank. It has no scheduler, and only does what it is sent."""

    def __init__(
        self,
        programs: Programs,
        stream: Stream,
        copier: RankCopier,
        apply: Callable[[Change], object],
    ) -> None:
        self._programs, self._stream, self._copier, self._apply = programs, stream, copier, apply
        self._events: deque[Event] = deque()

    @torch.inference_mode()
    def handle(self, message: object) -> None:
        match message:
            case RunCall(program, arrays, options):
                metadata, *columns = (array.to_numpy() for array in arrays)
                self._stream.run(Call(getattr(self._programs, program), metadata, columns, options))
            case RecordEvent():
                self._events.append(self._stream.record_event())
                while self._events and self._events[0].query():
                    self._events.popleft().synchronize()  # which frees its staging memory
            case StartHostCopy(number, copy) | StartDiskCopy(number, copy):
                self._copier.start(number, copy)
            case CancelCopy(number):
                self._copier.end(number)
            case Overwrite() | AdapterFiles() | DropAdapter():
                self._apply(message)
            case _:
                raise RuntimeError(f"rank 0 sent {message}")
