"""Dividing a host's cores, and lending an idle prefill worker's to a decode worker.

Each worker records whether it is idle in one byte of a table in shared memory. A borrower reads
the table before every step, so a lender that wakes shares its cores for one step at most.

Nothing is lent while other programs crowd the host. Every kernel waits for all its threads, so one
thread that has to wait for its core makes a step many times slower than it is without lending.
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

_CROWDED, _VERSION, _IDLE = range(3)  # byte offsets in the idle table; slots start at `_IDLE`
_MAX_SLOTS = 2**13


@dataclass(frozen=True)
class CoreShare:
    number: int  # the slot of the worker that owns these cores
    cores: tuple[int, ...]
    threads: int


@dataclass(frozen=True)
class CoreAllocation:
    own: CoreShare
    lenders: tuple[CoreShare, ...] = ()

    @property
    def max_threads(self) -> int:
        return sum(share.threads for share in (self.own, *self.lenders))


@dataclass(frozen=True)
class CoreAssignment:
    idle_table: str  # the table's path
    initial: CoreAllocation  # applies until the idle table publishes another


def allocate_cores(
    roles: Mapping[int, Role], max_threads: Mapping[int, int], may_lend: bool
) -> dict[int, CoreAllocation]:
    """Divide the cores. A worker lends to at most one other, and to none if cores are shared.

    `max_threads` caps the running workers, which cannot use more threads than they started for.
    """
    usable, own = resources.usable_cores(), {}
    for slot, cores in zip(roles, resources.share_cores(len(roles), usable), strict=True):
        threads = resources.threads_for(cores, len(roles))
        own[slot] = CoreShare(slot, cores, min(threads, max_threads.get(slot, threads)))
    allocations = {slot: CoreAllocation(share) for slot, share in own.items()}
    if may_lend and len(roles) <= len(usable):
        lenders = [own[slot] for slot, role in roles.items() if role is Role.PREFILL]
        borrowers = [slot for slot, role in roles.items() if role is Role.DECODE]
        for index, slot in enumerate(borrowers):
            enlarged = CoreAllocation(own[slot], tuple(lenders[index :: len(borrowers)]))
            if enlarged.max_threads <= max_threads.get(slot, enlarged.max_threads):
                allocations[slot] = enlarged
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
        """A counter that changes each time new allocations have been published."""
        return self._bytes[_VERSION]

    def publish(self, allocations: Mapping[int, CoreAllocation]) -> None:
        temporary = self.path.with_suffix(".new")
        temporary.write_bytes(msgspec.json.encode(allocations))
        temporary.replace(self.path.with_suffix(".json"))
        self._bytes[_VERSION] = (self.version + 1) % 256

    def allocations(self) -> dict[int, CoreAllocation]:
        published = self.path.with_suffix(".json").read_bytes()
        return msgspec.json.decode(published, type=dict[int, CoreAllocation])


class CoreLender:
    """A core lender pins a worker to its cores, lends them out, and borrows other workers'."""

    def __init__(self, cores: CoreAssignment, set_num_threads: Callable[[int], None]) -> None:
        self._idle_table, self._set_num_threads = IdleTable(Path(cores.idle_table)), set_num_threads
        self._allocation, self._max_threads = cores.initial, cores.initial.max_threads
        self._version: int | None = None
        self._pin([cores.initial.own])

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._idle_table.set_idle(self._allocation.own.number, idle=True)
        yield
        self._idle_table.set_idle(self._allocation.own.number, idle=False)

    def borrow(self, is_crowded: bool = False) -> None:
        """Run on this worker's own cores and on the cores of the lenders that are idle now."""
        table, slot = self._idle_table, self._allocation.own.number
        if table.version != self._version:
            self._version = table.version
            self._allocation = table.allocations().get(slot, self._allocation)
        own = self._allocation.own
        lenders = () if is_crowded or table.is_crowded else self._allocation.lenders
        shares = [own, *(share for share in lenders if table.is_idle(share.number))]
        if shares != self._shares:
            self._pin(shares)

    def _pin(self, shares: list[CoreShare]) -> None:
        self._shares, cores = shares, [core for share in shares for core in share.cores]
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # the thread has ended, or the core was taken from us
                os.sched_setaffinity(int(thread.name), cores)
        self._set_num_threads(min(self._max_threads, sum(share.threads for share in shares)))
