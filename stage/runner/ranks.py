"""Keeps a worker's ranks in step. Rank 0 broadcasts what it does to its device; the rest repeat it.

Every batch and every swap ends with a barrier. So once rank 0 sees one end, no rank still writes to
its pages, and they may be offered to a peer or be given to an import.
"""

import weakref
from collections import deque
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np
import torch

from stage.collectives import Collectives
from stage.devices.base import NO_ATTENTION, Call, Column, Event, Outputs, Stream
from stage.runner.buffers import HostCopy
from stage.runner.programs import Program, Programs
from stage.scheduler.sequence import SequenceView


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
class SwapOut:
    copy: int  # a number that is never reused
    pages: list[int]
    state_index: int


@dataclass(frozen=True)
class SwapIn:
    copy: int
    pages: list[int | None]
    state_index: int


@dataclass(frozen=True)
class DropCopy:
    copy: int


MESSAGES = RunCall, RecordEvent, SwapOut, SwapIn, DropCopy


@dataclass(frozen=True)
class _NumberedCopy:
    number: int
    own: HostCopy


class Primary:
    """The primary is rank 0's `Stream` and `Swapper`."""

    def __init__(self, programs: Programs, stream: Stream, collectives: Collectives) -> None:
        self.buckets, self.padded, self.capture = stream.buckets, stream.padded, stream.capture
        self._buffers = programs.buffers
        self._stream, self._broadcast = stream, collectives.broadcast
        self._barrier = Call(programs.barrier, NO_ATTENTION, [np.zeros(1, np.float32)])
        self._copy_numbers = count()

    def run(self, call: Call) -> Outputs:
        arrays = list(map(Array.of, (call.attn_metadata, *call.columns)))
        self._broadcast(RunCall(Program(call.program.__name__), arrays, dict(call.options)))
        return self._stream.run(call)

    def record_event(self) -> Event:
        self.run(self._barrier)
        self._broadcast(RecordEvent())
        return self._stream.record_event()

    def swap_out(self, sequence: SequenceView, pages: list[int]) -> object:
        number, place = next(self._copy_numbers), self._buffers.newest_state(sequence)
        self._broadcast(SwapOut(number, pages, place))
        copy = _NumberedCopy(number, self._buffers.copy_to_host(pages, place))
        weakref.finalize(copy, self._broadcast, DropCopy(number)).atexit = False
        self.record_event().synchronize()
        return copy

    def swap_in(self, sequence: SequenceView, snapshot: object, pages: list[int | None]) -> None:
        assert isinstance(snapshot, _NumberedCopy)
        place = self._buffers.newest_state(sequence)
        self._broadcast(SwapIn(snapshot.number, pages, place))
        self._buffers.copy_from_host(snapshot.own, pages, place)
        self.record_event().synchronize()


class Secondary:
    """A secondary is any other rank. It has no scheduler, and only does what it is sent."""

    def __init__(self, programs: Programs, stream: Stream) -> None:
        self._programs, self._stream = programs, stream
        self._events: deque[Event] = deque()
        self._copies: dict[int, HostCopy] = {}

    @torch.inference_mode()
    def handle(self, message: object) -> None:
        buffers = self._programs.buffers
        match message:
            case RunCall(program, arrays, options):
                metadata, *columns = (array.to_numpy() for array in arrays)
                self._stream.run(Call(getattr(self._programs, program), metadata, columns, options))
            case RecordEvent():
                self._events.append(self._stream.record_event())
                while self._events and self._events[0].query():
                    self._events.popleft().synchronize()  # which frees its staging memory
            case SwapOut(copy, pages, state_index):
                self._copies[copy] = buffers.copy_to_host(pages, state_index)
            case SwapIn(copy, pages, state_index):
                buffers.copy_from_host(self._copies[copy], pages, state_index)
            case DropCopy(copy):
                del self._copies[copy]
            case _:
                raise RuntimeError(f"rank 0 sent {message}")
