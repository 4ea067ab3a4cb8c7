"""Decides which cached page to give up, from when its conversation is expected back.

Conversations come back in turn. Once they outgrow a pool, the least recently used is the one that
is needed next, so evicting it finds nothing. Here it goes first only if it is overdue. Otherwise
the one that is expected last makes room, and the others stay whole.

Time is counted in the pages that requests have used, so it follows the traffic and not the clock.
"""

import heapq
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import NamedTuple

_MAX_REMEMBERED = 2**16  # hashes
_MAX_LISTED = 3  # times the pool's size, in pages that runs list
_GRACE = 2  # a page is overdue after this many of its conversation's intervals
_FIRST_GRACE = 3  # and after this many times the pool's size, if it has never come back


class ReuseHistory:
    """The history remembers when prefixes were last used, also after their pages have gone."""

    def __init__(self) -> None:
        self.now = 0
        self._last_used: dict[bytes, int] = {}

    def record(self, hashes: Sequence[bytes], pages: int) -> None:
        """Remember the end of a chain, and some earlier links, where the next turn may part."""
        self.now += pages
        for distance in (2**power for power in range(len(hashes).bit_length())):
            self._last_used.pop(hashes[-distance], None)
            self._last_used[hashes[-distance]] = self.now
        if len(self._last_used) > _MAX_REMEMBERED:
            self._last_used = dict(list(self._last_used.items())[_MAX_REMEMBERED // 2 :])

    def interval(self, hashes: Sequence[bytes]) -> int | None:
        """Return how long ago a good part of this chain was last used, or None if it is new."""
        for prefix_hash in reversed(hashes[len(hashes) // 4 :]):
            if (used := self._last_used.get(prefix_hash)) is not None:
                return self.now - used
        return None


class _Expectation(NamedTuple):
    due: float  # infinite if that is unknown
    overdue: int


_EXPIRED = _Expectation(math.inf, -1)


@dataclass(eq=False, slots=True)
class _Run:
    """Pages of one chain that were freed together and are worth the same. The last goes first."""

    pages: list[int]


class EvictionOrder:
    """The cached pages that nobody holds. Among equals, the run that was added first goes first.

    A turn may free thousands of pages, so the work is done for runs and not for each page.
    """

    def __init__(self, capacity: int, history: ReuseHistory) -> None:
        self.pages: dict[int, _Run] = {}  # a run may also list pages that have left it since
        self._capacity, self._history, self._numbers = capacity, history, count()
        self._expected: dict[int, _Expectation] = {}
        self._by_overdue: list[tuple[tuple[float, ...], _Run]] = []
        self._by_worth: list[tuple[tuple[float, ...], _Run]] = []
        self._num_listed = 0

    def expect(self, pages: list[int], interval: int | None) -> None:
        """Say when pages will be used again, or with None that this is unknown.

        A page is not overdue before a pool's worth of others has been used, as without this order.
        One that other conversations continue stays for as long as they expected it to.
        """
        now = self._history.now
        for old, run in groupby(pages, self._expected.get):
            due, overdue = old or (math.inf, 0)
            if interval is None:
                new = _Expectation(due, max(overdue, now + _FIRST_GRACE * self._capacity))
            else:
                limit = now + max(self._capacity, _GRACE * interval)
                new = _Expectation(now + interval, max(overdue if due < math.inf else 0, limit))
            self._expected |= dict.fromkeys(run, new)

    def expire(self, pages: list[int]) -> None:
        """Say that pages are more overdue than any that may still be used."""
        self._expected |= dict.fromkeys(pages, _EXPIRED)

    def is_expired(self, page: int) -> bool:
        return self._expected.get(page) is _EXPIRED

    def add(self, pages: list[int], spare: Container[int]) -> None:
        """Add a chain's pages, or move them. One is spare if another worker or a tier has it."""
        for is_spare, alike in groupby(reversed(pages), spare.__contains__):
            for expected, members in groupby(alike, self._expected.get):
                due, overdue = expected or (math.inf, self._history.now + self._capacity)
                run, number = _Run(list(members)[::-1]), next(self._numbers)
                self.pages |= dict.fromkeys(run.pages, run)
                heapq.heappush(self._by_overdue, ((overdue, number), run))
                heapq.heappush(self._by_worth, ((not is_spare, -due, number), run))
        self._num_listed += len(pages)
        if self._num_listed > _MAX_LISTED * self._capacity:
            self._compact()

    def forget(self, page: int) -> None:
        """Drop all that is known of a page that leaves the cache."""
        self.pages.pop(page, None)
        self._expected.pop(page, None)

    def choose(self) -> int:
        """Return the page that is most overdue, or else a spare one, or else the one due last."""
        (overdue, _), page = self._first(self._by_overdue)
        in_use = self._capacity - len(self.pages)  # by requests that have not been counted yet
        return page if overdue <= self._history.now + in_use else self._first(self._by_worth)[1]

    def _first(self, heap: list[tuple[tuple[float, ...], _Run]]) -> tuple[tuple[float, ...], int]:
        while True:
            key, run = heap[0]
            if not run.pages:
                heapq.heappop(heap)
            elif self.pages.get(run.pages[-1]) is run:
                return key, run.pages[-1]
            else:
                run.pages.pop()

    def _compact(self) -> None:
        live = set(self.pages.values())
        for run in live:
            run.pages = [page for page in run.pages if self.pages.get(page) is run]
        self._by_overdue = sorted(each for each in self._by_overdue if each[1] in live)
        self._by_worth = sorted(each for each in self._by_worth if each[1] in live)
        self._num_listed = len(self.pages)
