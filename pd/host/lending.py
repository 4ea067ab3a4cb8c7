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

_CROWDED, _EDITION, _IDLE = range(3)  # where things stand on the board
_MOST_PLACES = 2**13


@dataclass(frozen=True)
class Share:
    """One worker's own part of the host."""

    number: int  # of its place
    cores: tuple[int, ...]
    threads: int


@dataclass(frozen=True)
class Allotment:
    own: Share
    lenders: tuple[Share, ...] = ()

    @property
    def most_threads(self) -> int:
        return sum(share.threads for share in (self.own, *self.lenders))


@dataclass(frozen=True)
class Seat:
    board: str
    first: Allotment  # until the board has another


def allot(
    roles: Mapping[int, Role], most_threads: Mapping[int, int], may_lend: bool
) -> dict[int, Allotment]:
    """Nobody lends to two, and nobody lends at all if cores are shared already.

    A worker that is running cannot have more threads than it was started for.
    """
    usable, own = resources.usable_cores(), {}
    for place, cores in zip(roles, resources.share_cores(len(roles), usable), strict=True):
        threads = resources.threads_for(cores, len(roles))
        own[place] = Share(place, cores, min(threads, most_threads.get(place, threads)))
    allotments = {place: Allotment(share) for place, share in own.items()}
    if may_lend and len(roles) <= len(usable):
        idlers = [own[place] for place, role in roles.items() if role is Role.PREFILL]
        borrowers = [place for place, role in roles.items() if role is Role.DECODE]
        for turn, place in enumerate(borrowers):
            lent = Allotment(own[place], tuple(idlers[turn :: len(borrowers)]))
            if lent.most_threads <= most_threads.get(place, lent.most_threads):
                allotments[place] = lent
    return allotments


class Board:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("r+b") as file:
            self._bytes = mmap.mmap(file.fileno(), 0)

    @classmethod
    def create(cls, path: Path) -> Self:
        path.write_bytes(bytes(_IDLE + _MOST_PLACES))
        return cls(path)

    @property
    def is_crowded(self) -> bool:
        return bool(self._bytes[_CROWDED])

    @is_crowded.setter
    def is_crowded(self, value: bool) -> None:
        self._bytes[_CROWDED] = value

    def post(self, place: int, *, idle: bool) -> None:
        self._bytes[_IDLE + place] = idle

    def is_idle(self, place: int) -> bool:
        return bool(self._bytes[_IDLE + place])

    @property
    def edition(self) -> int:
        """It changes after the allotments have."""
        return self._bytes[_EDITION]

    def publish(self, allotments: Mapping[int, Allotment]) -> None:
        draft = self.path.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(allotments))
        draft.replace(self.path.with_suffix(".json"))
        self._bytes[_EDITION] = (self.edition + 1) % 256

    def allotments(self) -> dict[int, Allotment]:
        published = self.path.with_suffix(".json").read_bytes()
        return msgspec.json.decode(published, type=dict[int, Allotment])


class Cores:
    """Those that this process runs on."""

    def __init__(self, seat: Seat, use_threads: Callable[[int], None]) -> None:
        self._board, self._use_threads = Board(Path(seat.board)), use_threads
        self._allotment, self._most_threads = seat.first, seat.first.most_threads
        self._edition: int | None = None
        self._run_with([seat.first.own])

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._board.post(self._allotment.own.number, idle=True)
        yield
        self._board.post(self._allotment.own.number, idle=False)

    def borrow(self) -> None:
        """Take the cores of the lenders that are idle now, and give back the others."""
        board, place = self._board, self._allotment.own.number
        if board.edition != self._edition:
            self._edition = board.edition
            self._allotment = board.allotments().get(place, self._allotment)
        lenders = () if board.is_crowded else self._allotment.lenders
        shares = [self._allotment.own, *(each for each in lenders if board.is_idle(each.number))]
        if shares != self._shares:
            self._run_with(shares)

    def _run_with(self, shares: list[Share]) -> None:
        self._shares, cores = shares, [core for share in shares for core in share.cores]
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # the thread has ended, or the core was taken from us
                os.sched_setaffinity(int(thread.name), cores)
        self._use_threads(min(self._most_threads, sum(share.threads for share in shares)))
