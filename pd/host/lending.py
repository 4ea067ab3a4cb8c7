"""Dividing a host's cores, and lending an idle prefill worker's to a decode worker.

Workers post whether they are idle on a board in shared memory, one byte each. A borrower looks
before every step, so a lender that wakes shares its cores for one step at most.

Nothing is lent while the host is crowded. Every kernel waits for all its threads, so one that has
to queue for its core behind another program makes a step many times slower than no loan would.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from pd.host import resources
from router.fleet.workers import Role

_CROWDED, _VERSION, _IDLE = range(3)  # where things stand on the board
_MAX_SLOTS = 2**13


@dataclass(frozen=True)
class CoreShare:
    """One worker's own part of the host."""

    number: int  # of its place
    cores: tuple[int, ...]
    threads: int


@dataclass(frozen=True)
class CoreAllocation:
    own: CoreShare
    lenders: tuple[CoreShare, ...] = ()

    @property
    def most_threads(self) -> int:
        return sum(share.threads for share in (self.own, *self.lenders))


@dataclass(frozen=True)
class CoreAssignment:
    idle_table: str
    first: CoreAllocation  # until the board has another


def allocate_cores(
    roles: Mapping[int, Role], most_threads: Mapping[int, int], may_lend: bool
) -> dict[int, CoreAllocation]:
    """Nobody lends to two, and nobody lends at all if cores are shared already.

    A worker that is running cannot have more threads than it was started for.
    """
    usable, own = resources.usable_cores(), {}
    for slot, cores in zip(roles, resources.share_cores(len(roles), usable), strict=True):
        threads = resources.threads_for(cores, len(roles))
        own[slot] = CoreShare(slot, cores, min(threads, most_threads.get(slot, threads)))
    allocations = {slot: CoreAllocation(share) for slot, share in own.items()}
    if may_lend and len(roles) <= len(usable):
        idlers = [own[slot] for slot, role in roles.items() if role is Role.PREFILL]
        borrowers = [slot for slot, role in roles.items() if role is Role.DECODE]
        for turn, slot in enumerate(borrowers):
            lent = CoreAllocation(own[slot], tuple(idlers[turn :: len(borrowers)]))
            if lent.most_threads <= most_threads.get(slot, lent.most_threads):
                allocations[slot] = lent
    return allocations


class IdleTable:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("r+b") as file:
            self._bytes = mmap.mmap(file.fileno(), 0)

    @classmethod
    def create(cls, path: Path) -> Self:
        path.write_bytes(bytes(_IDLE + _MAX_SLOTS))
        return cls(path)

    @property
    def is_crowded(self) -> bool:
        return bool(self._bytes[_CROWDED])

    @is_crowded.setter
    def is_crowded(self, value: bool) -> None:
        self._bytes[_CROWDED] = value

    def set_idle(self, slot: int, *, idle: bool) -> None:
        self._bytes[_IDLE + slot] = idle

    def is_idle(self, slot: int) -> bool:
        return bool(self._bytes[_IDLE + slot])

    @property
    def version(self) -> int:
        """It changes after the allotments have."""
        return self._bytes[_VERSION]

    def publish(self, allocations: Mapping[int, CoreAllocation]) -> None:
        draft = self.path.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(allocations))
        draft.replace(self.path.with_suffix(".json"))
        self._bytes[_VERSION] = (self.version + 1) % 256

    def allocations(self) -> dict[int, CoreAllocation]:
        published = self.path.with_suffix(".json").read_bytes()
        return msgspec.json.decode(published, type=dict[int, CoreAllocation])


class CoreLender:
    """Those that this process runs on."""

    def __init__(self, cores: CoreAssignment, set_num_threads: Callable[[int], None]) -> None:
        self._idle_table, self._set_num_threads = IdleTable(Path(cores.idle_table)), set_num_threads
        self._allocation, self._most_threads = cores.first, cores.first.most_threads
        self._version: int | None = None
        self._run_with([cores.first.own])

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._idle_table.set_idle(self._allocation.own.number, idle=True)
        yield
        self._idle_table.set_idle(self._allocation.own.number, idle=False)

    def borrow(self) -> None:
        """Take the cores of the lenders that are idle now, and give back the others."""
        idle_table, slot = self._idle_table, self._allocation.own.number
        if idle_table.version != self._version:
            self._version = idle_table.version
            self._allocation = idle_table.allocations().get(slot, self._allocation)
        lenders = () if idle_table.is_crowded else self._allocation.lenders
        shares = [
            self._allocation.own,
            *(each for each in lenders if idle_table.is_idle(each.number)),
        ]
        if shares != self._shares:
            self._run_with(shares)

    def _run_with(self, shares: list[CoreShare]) -> None:
        self._shares, cores = shares, [core for share in shares for core in share.cores]
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # the thread has ended, or the core was taken from us
                os.sched_setaffinity(int(thread.name), cores)
        self._set_num_threads(min(self._most_threads, sum(share.threads for share in shares)))
