"""Decides which cached page to give up, from when its conversation is expected back.

Conversations come back in turn. Once they outgrow a pool, the least recently used is the one that
is needed next, so evicting it finds nothing. Here it goes first only if it is overdue. Otherwise
the one that is expected last makes room, and the others stay whole.

Time is counted in the pages that requests have used, so it follows the traffic and not the clock.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import count

_MAX_REMEMBERED = 2**16  # hashes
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


class EvictionOrder:
    """The cached pages that nobody holds. Among equals, the one that was added first goes first."""

    def __init__(self, capacity: int, history: ReuseHistory) -> None:
        self.pages: dict[int, int] = {}  # each with the number of its entries in the heaps
        self._capacity, self._history, self._numbers = capacity, history, count()
        self._expected: dict[int, tuple[float, int]] = {}  # when a page is due, and when overdue
        self._by_overdue: list[tuple[int, int, int]] = []
        self._by_worth: list[tuple[bool, float, int, int]] = []

    def expect(self, pages: Iterable[int], interval: int | None) -> None:
        """Say when held pages will be used again, or with None that this is unknown.

        A page is not overdue before a pool's worth of others has been used, as without this order.
        One that other conversations continue stays for as long as they expected it to.
        """
        now, expected = self._history.now, self._expected
        for page in pages:
            due, overdue = expected.get(page, (math.inf, 0))
            if interval is None:
                expected[page] = due, max(overdue, now + _FIRST_GRACE * self._capacity)
            else:
                limit = now + max(self._capacity, _GRACE * interval)
                expected[page] = now + interval, max(overdue if due < math.inf else 0, limit)

    def add(self, page: int, is_spare: bool) -> None:
        """Add a page. It is spare if another worker or a tier holds it too."""
        due, overdue = self._expected.get(page) or (math.inf, self._history.now + self._capacity)
        self.pages[page] = number = next(self._numbers)
        heapq.heappush(self._by_overdue, (overdue, number, page))
        heapq.heappush(self._by_worth, (not is_spare, -due, number, page))
        if max(len(self._by_overdue), len(self._by_worth)) > 2 * self._capacity:
            self._by_overdue = sorted(filter(self._is_current, self._by_overdue))
            self._by_worth = sorted(filter(self._is_current, self._by_worth))

    def forget(self, page: int) -> None:
        """Drop all that is known of a page that leaves the cache."""
        self.pages.pop(page, None)
        self._expected.pop(page, None)

    def choose(self) -> int:
        """Return the page that is most overdue, or else a spare one, or else the one due last."""
        while not self._is_current(self._by_overdue[0]):
            heapq.heappop(self._by_overdue)
        while not self._is_current(self._by_worth[0]):
            heapq.heappop(self._by_worth)
        overdue, _, page = self._by_overdue[0]
        in_use = self._capacity - len(self.pages)  # by requests that have not been counted yet
        return page if overdue <= self._history.now + in_use else self._by_worth[0][-1]

    def _is_current(self, entry: tuple[int, int, int] | tuple[bool, float, int, int]) -> bool:
        return self.pages.get(entry[-1]) == entry[-2]
