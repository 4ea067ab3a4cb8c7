"""Copying as a group. Rank 0 tells the others what to copy, and a copy ends once all have ended."""

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import count

from stage.collectives import Collectives
from stage.scheduler.sequence import SequenceView
from stage.scheduler.sources.copier import CopyEnded, DiskCopy, HostCopy
from stage.tiers.rank_copier import RankCopier

_POLL_INTERVAL_S = 1e-4


@dataclass(frozen=True)
class StartHostCopy:
    number: int
    copy: HostCopy


@dataclass(frozen=True)
class StartDiskCopy:
    number: int
    copy: DiskCopy


@dataclass(frozen=True)
class CancelCopy:
    number: int


class GroupCopier:
    """The `Copier` of rank 0."""

    def __init__(
        self,
        create_own: Callable[[Callable[[CopyEnded], None]], RankCopier],
        newest_state: Callable[[SequenceView], int],
        collectives: Collectives,
    ) -> None:
        self._own_ends: deque[CopyEnded] = deque()
        self._own, self._newest_state = create_own(self._own_ends.append), newest_state
        self._collectives, self._numbers = collectives, count()
        self._parts: dict[int, list[CopyEnded]] = {}  # of the copies that have not ended everywhere
        self._ended: dict[int, CopyEnded] = {}

    def start(self, copy: HostCopy | DiskCopy) -> int:
        self._parts[number := next(self._numbers)] = []
        if isinstance(copy, HostCopy):
            self._collectives.broadcast(StartHostCopy(number, copy))
        else:
            self._collectives.broadcast(StartDiskCopy(number, copy))
        self._own.start(number, copy)
        return number

    def cancel(self, number: int) -> None:
        self._collectives.broadcast(CancelCopy(number))
        self._own.end(number)

    def poll(self, wait_for: Collection[int] = ()) -> list[CopyEnded]:
        self._wait(wait_for)
        ended, self._ended = self._ended, {}
        return list(ended.values())

    def swap(self, copy: HostCopy, sequence: SequenceView, row: int) -> None:
        self._wait([number := self.start(replace(copy, state=(self._newest_state(sequence), row)))])
        if not all(self._ended.pop(number).done):
            raise RuntimeError("a preempted request could not be copied")

    def _wait(self, numbers: Collection[int]) -> None:
        self._collect()
        while not self._parts.keys().isdisjoint(numbers):
            time.sleep(_POLL_INTERVAL_S)
            self._collect()

    def _collect(self) -> None:
        own = [self._own_ends.popleft() for _ in range(len(self._own_ends))]
        for part in (*own, *self._collectives.take_reports()):
            assert isinstance(part, CopyEnded)
            (parts := self._parts[part.number]).append(part)
            if len(parts) == self._collectives.partition.degree:
                done = [all(flags) for flags in zip(*(each.done for each in parts), strict=True)]
                seconds = max(each.seconds for each in self._parts.pop(part.number))
                self._ended[part.number] = CopyEnded(part.number, done, seconds)
