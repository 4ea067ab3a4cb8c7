"""Where sequences wait for an attempt: while no worker is alive, and while they are suspects.

A suspect has lost a worker since its last token, and may be the cause. A worker gets one suspect at
a time, so the one that kills workers does not take the same bystanders with it again.
"""

import asyncio
import time
from collections.abc import Callable

from router.dispatch.attempts import Attempts
from router.dispatch.generation import Generation
from router.fleet.workers import Fleet

_RECHECK_S = 0.1


class PendingQueue:
    def __init__(
        self, fleet: Fleet, attempts: Attempts, wait_s: float, give_up: Callable[[Generation], None]
    ) -> None:
        """`give_up` gets each that has been here, with nobody alive, for `wait_s`."""
        self._fleet, self._attempts = fleet, attempts
        self._wait_s, self._give_up = wait_s, give_up
        self._lines: dict[tuple[int, int], dict[Generation, float]] = {}  # by rank: since when
        self._outage: asyncio.TimerHandle | None = None

    def add(self, generation: Generation) -> None:
        self._lines.setdefault(_rank(generation), {})[generation] = time.monotonic()

    def discard(self, generation: Generation) -> None:
        if line := self._lines.get(_rank(generation)):
            line.pop(generation, None)
            if not line:
                del self._lines[_rank(generation)]

    def start_ready(self) -> None:
        """Start those that may start."""
        is_stalled = bool(self._lines) and not self._fleet.has_ready
        if is_stalled:
            loop = asyncio.get_running_loop()
            self._outage = self._outage or loop.call_later(self._wait_s, self._expire)
            return
        if self._outage:
            self._outage.cancel()
            self._outage = None
        for rank in sorted(self._lines):
            for generation in self._attempts.start(self._lines[rank]):
                self.discard(generation)

    def _expire(self) -> None:
        latest, lines = time.monotonic() - self._wait_s, self._lines.values()
        for generation in [each for line in lines for each in line if line[each] <= latest]:
            self._give_up(generation)
        loop = asyncio.get_running_loop()
        self._outage = loop.call_later(_RECHECK_S, self._expire) if self._lines else None


def _rank(generation: Generation) -> tuple[int, int]:
    """Within a priority the likeliest culprits go first, so that they end soonest."""
    return generation.request.priority, -generation.crashes
