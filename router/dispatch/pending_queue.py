"""The generations that wait for an attempt, because no worker is alive or a suspect blocks them.

A suspect has lost a worker since its last token, and may be the cause. A worker gets one suspect at
a time, so a request that kills workers does not take the same innocent requests down again.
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
        """`give_up` is called on each generation that has waited `wait_s` with no worker alive."""
        self._fleet, self._attempts = fleet, attempts
        self._wait_s, self._give_up = wait_s, give_up
        self._queues: dict[tuple[int, int], dict[Generation, float]] = {}  # rank: times of entry
        self._outage_timer: asyncio.TimerHandle | None = None

    def add(self, generation: Generation) -> None:
        self._queues.setdefault(_rank(generation), {})[generation] = time.monotonic()

    def discard(self, generation: Generation) -> None:
        if queue := self._queues.get(_rank(generation)):
            queue.pop(generation, None)
            if not queue:
                del self._queues[_rank(generation)]

    def start_ready(self) -> None:
        """Start every generation that a worker may take now."""
        if self._queues and not self._fleet.has_ready:
            loop = asyncio.get_running_loop()
            self._outage_timer = self._outage_timer or loop.call_later(self._wait_s, self._expire)
            return
        if self._outage_timer:
            self._outage_timer.cancel()
            self._outage_timer = None
        for rank in sorted(self._queues):
            for generation in self._attempts.start(self._queues[rank]):
                self.discard(generation)

    def _expire(self) -> None:
        cutoff = time.monotonic() - self._wait_s
        waiting = [entry for queue in self._queues.values() for entry in queue.items()]
        for generation, added_at in waiting:
            if added_at <= cutoff:
                self._give_up(generation)
        loop = asyncio.get_running_loop()
        self._outage_timer = loop.call_later(_RECHECK_S, self._expire) if self._queues else None


def _rank(generation: Generation) -> tuple[int, int]:
    """Return the sort key. Within a priority, the likeliest culprits go first to fail soonest."""
    return generation.request.priority, -generation.crashes
