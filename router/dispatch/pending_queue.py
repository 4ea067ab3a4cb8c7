"""The generations that wait for an attempt, because no worker is alive or a suspect blocks them.

A suspect has lost a worker lately, and may be the cause. A worker gets one suspect at a time, so a
request that kills workers does not take the same innocent requests down again.
"""

import asyncio
import time
from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from router.dispatch.attempts import Attempts
from router.dispatch.generation import Generation
from router.fleet.workers import Fleet

_RECHECK_S = 0.1


class _Pending(NamedTuple):
    rank: tuple[int, ...]
    added_at: float
    generation: Generation


class PendingQueue:
    """Suspects and others queue apart. In either queue, what blocks one blocks all behind it."""

    def __init__(
        self, fleet: Fleet, attempts: Attempts, wait_s: float, give_up: Callable[[Generation], None]
    ) -> None:
        """`give_up` is called on each generation that has waited `wait_s` with no worker alive.

        That wait begins anew for as long as a worker makes progress with its start.
        """
        self._fleet, self._attempts = fleet, attempts
        self._wait_s, self._give_up = wait_s, give_up
        self._suspects: list[_Pending] = []
        self._others: list[_Pending] = []
        self._places: dict[Generation, tuple[list[_Pending], _Pending]] = {}
        self._arrivals = count()
        self._outage_timer: asyncio.TimerHandle | None = None
        self._loading_at = 0.0  # when a worker was last seen to make progress with its start

    @property
    def awaits_start(self) -> bool:
        """Whether a worker's start keeps requests waiting. With no wait allowed, none does."""
        return self._wait_s > 0 and self._fleet.is_loading

    def __contains__(self, generation: Generation) -> bool:
        return generation in self._places

    def add(self, generation: Generation) -> None:
        """Within a priority, the likeliest culprits go first, so that they fail soonest."""
        self.discard(generation)
        suspicion = generation.suspicion
        rank = generation.request.priority, -suspicion.weight, next(self._arrivals)
        queue = self._suspects if suspicion.is_suspect else self._others
        insort(queue, entry := _Pending(rank, time.monotonic(), generation))
        self._places[generation] = queue, entry

    def discard(self, generation: Generation) -> None:
        if place := self._places.pop(generation, None):
            queue, entry = place
            del queue[bisect_left(queue, entry)]

    def start_ready(self) -> None:
        """Start every generation that a worker may take now."""
        if self._places and not self._fleet.candidates:
            loop = asyncio.get_running_loop()
            self._outage_timer = self._outage_timer or loop.call_later(0, self._expire)
            return
        if self._outage_timer:
            self._outage_timer.cancel()
            self._outage_timer = None
        for queue in filter(None, (self._suspects, self._others)):
            for generation in self._attempts.start(entry.generation for entry in queue):
                self.discard(generation)

    def _expire(self) -> None:
        now = time.monotonic()
        if self.awaits_start:
            self._loading_at = now
        for _, added_at, generation in [*self._suspects, *self._others]:
            if max(added_at, self._loading_at) <= now - self._wait_s:
                self._give_up(generation)
        loop = asyncio.get_running_loop()
        self._outage_timer = loop.call_later(_RECHECK_S, self._expire) if self._places else None
