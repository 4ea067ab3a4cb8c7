"""Dividing a host's cores, and lending those of idle workers to workers of the other role.

Each worker records whether it is idle in one byte of a table in shared memory. A borrower picks its
lenders before every batch. Its threads on their cores watch those bytes, and leave as soon as a
lender has work again.
"""

import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
from typing import Self

import msgspec

from pd.host import resources
from router.supervision import Role
from transport.shared_file import create_shared_file

_CROWDED, _VERSION, _IDLE = range(3)  # byte offsets in the idle table; slots start at `_IDLE`
_ALLOCATIONS = _IDLE + 2**13  # a line of JSON
_TABLE_BYTES = 2**22  # of which only what is written takes memory

SetThreads = Callable[[int, Sequence[memoryview]], None]  # as `Device.set_threads`


@dataclass(frozen=True)
class CoreShare:
    number: int  # the slot of the worker that owns these cores
    cores: tuple[int, ...]
    threads: int


@dataclass(frozen=True)
class CoreAllocation:
    own: CoreShare
    lenders: tuple[CoreShare, ...] = ()


Allocations = dict[int, list[CoreAllocation]]  # for each slot, and then for each rank


@dataclass(frozen=True)
class CoreAssignment:
    idle_table: int  # the table's file descriptor, which the worker inherits
    initial: CoreAllocation  # applies until the idle table publishes another
    rank: int = 0


def allocate_cores(
    roles: Mapping[int, Role], degrees: Mapping[int, int], may_lend: bool
) -> Allocations:
    """Divide the cores. A rank lends to at most one other, and to none if cores are shared."""
    usable, slots = resources.usable_cores(), [s for s in roles for _ in range(degrees[s])]
    shares = [
        CoreShare(slot, cores, resources.threads_for(cores, len(slots)))
        for slot, cores in zip(slots, resources.share_cores(len(slots), usable), strict=True)
    ]
    borrowed: dict[CoreShare, tuple[CoreShare, ...]] = {}
    if may_lend and len(slots) <= len(usable):
        for lending, borrowing in permutations([Role.PREFILL, Role.DECODE]):
            lenders = tuple(share for share in shares if roles[share.number] is lending)
            borrowers = [share for share in shares if roles[share.number] is borrowing]
            borrowed |= {own: lenders[i :: len(borrowers)] for i, own in enumerate(borrowers)}
    allocations: Allocations = {slot: [] for slot in roles}
    for share in shares:
        allocations[share.number].append(CoreAllocation(share, borrowed.get(share, ())))
    return allocations


class IdleTable:
    """The table is on no disk, so neither a full one nor a cleaner of files can harm it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._bytes = descriptor, mmap.mmap(descriptor, _TABLE_BYTES)

    @classmethod
    def create(cls) -> Self:
        return cls(create_shared_file("idle-table", _TABLE_BYTES))

    @property
    def is_crowded(self) -> bool:
        return bool(self._bytes[_CROWDED])

    @is_crowded.setter
    def is_crowded(self, value: bool) -> None:
        self._bytes[_CROWDED] = value

    def set_idle(self, slot: int, *, idle: bool) -> None:
        self._bytes[_IDLE + slot] = idle

    def idle_flag(self, slot: int) -> memoryview:
        """Return a view of the byte that is 1 while the worker is idle."""
        return memoryview(self._bytes)[_IDLE + slot : _IDLE + slot + 1]

    @property
    def version(self) -> int:
        """A counter that is odd while new allocations are being published."""
        return self._bytes[_VERSION]

    def publish(self, allocations: Allocations) -> None:
        line = msgspec.json.encode(allocations) + b"\n"
        self._bytes[_VERSION] += 1
        self._bytes[_ALLOCATIONS : _ALLOCATIONS + len(line)] = line
        self._bytes[_VERSION] = (self.version + 1) % 256

    def allocations(self, version: int) -> Allocations | None:
        """Return the allocations of this version, or None if they are not there whole."""
        line = self._bytes[_ALLOCATIONS : self._bytes.find(b"\n", _ALLOCATIONS)]
        if version % 2 or version != self.version:
            return None
        return msgspec.json.decode(line, type=Allocations)


class CoreLender:
    """A core lender pins a rank to its cores, lends them out, and borrows other workers'."""

    def __init__(self, cores: CoreAssignment, set_threads: SetThreads) -> None:
        self._idle_table, self._set_threads = IdleTable(cores.idle_table), set_threads
        self._allocation, self._rank, self._version = cores.initial, cores.rank, -1
        self._shares: list[CoreShare] = []

    def lend(self) -> None:
        self._idle_table.set_idle(self._allocation.own.number, idle=True)

    def claim(self) -> None:
        """Take this worker's cores back, and borrow those of the lenders that are idle now."""
        table, slot = self._idle_table, self._allocation.own.number
        table.set_idle(slot, idle=False)
        if (version := table.version) != self._version and (latest := table.allocations(version)):
            self._version, ranks = version, latest.get(slot, [])
            self._allocation = ranks[self._rank] if self._rank < len(ranks) else self._allocation
        own, offered = self._allocation.own, () if table.is_crowded else self._allocation.lenders
        lenders = [share for share in offered if table.idle_flag(share.number)[0]]
        if [own, *lenders] != self._shares:
            self._shares = [own, *lenders]
            pin(self._shares)
            flags = [table.idle_flag(each.number) for each in lenders for _ in range(each.threads)]
            self._set_threads(own.threads, flags)


def pin(shares: Sequence[CoreShare]) -> None:
    """Keep all threads of this process on these cores."""
    cores = [core for share in shares for core in share.cores]
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208, since this runs between two tokens
        with suppress(OSError):  # the thread has ended, or the core was taken from us
            os.sched_setaffinity(int(thread), cores)
