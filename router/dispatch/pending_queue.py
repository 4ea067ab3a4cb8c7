"""The generations that wait for a worker, for their tenant's `max_running`, or behind a suspect.

A suspect has lost a worker lately, and may be the cause. A worker gets one suspect at a time, so a
request that kills workers does not take the same innocent requests down again.
"""

import asyncio
import time
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from router.dispatch.attempts import Attempts
from router.dispatch.generation import Generation
from router.dispatch.running_limits import RunningLimits
from router.fleet.workers import Fleet

_RECHECK_S = 0.1
_POLL_S = 0.01  # for a place that another router has freed, or that no event has offered


class _Pending(NamedTuple):
    rank: tuple[int, ...]
    added_at: float
    generation: Generation


class PendingQueue:
    """Suspects, and each tenant with a limit, queue apart. What blocks one blocks all behind it."""

    def __init__(
        self,
        fleet: Fleet,
        attempts: Attempts,
        limits: RunningLimits,
        wait_s: float,
        give_up: Callable[[Generation], None],
    ) -> None:
        """`give_up` is called on each generation that has waited `wait_s` with no worker alive.

        That wait begins anew for as long as a worker makes progress with its start.
        """
        self._fleet, self._attempts, self._limits = fleet, attempts, limits
        self._wait_s, self._give_up = wait_s, give_up
        # By whether they are free of suspicion, and by the tenant if that has a limit.
        self._queues = defaultdict[tuple[bool, str], list[_Pending]](list)
        self._places: dict[Generation, tuple[list[_Pending], _Pending]] = {}
        self._arrivals = count()
        self._outage_timer: asyncio.TimerHandle | None = None
        self._poll_timer: asyncio.TimerHandle | None = None
        self._outage_at = 0.0  # when it began, or a worker last made progress with its start

    @property
    def awaits_start(self) -> bool:
        """Whether a worker's start keeps requests waiting. With no wait allowed, none does."""
        return self._wait_s > 0 and self._fleet.is_loading

    def __contains__(self, generation: Generation) -> bool:
        return generation in self._places

    def add(self, generation: Generation) -> None:
        """Within a priority, the likeliest culprits go first, so that they fail soonest."""
        self.discard(generation)
        suspicion, request = generation.suspicion, generation.request
        is_limited = request.tenant in self._limits.limits
        # Under a limit, a stream that has lost its place gets the next one.
        own = (not generation.attempts, request.own_priority) if is_limited else ()
        rank = request.priority, -suspicion.weight, *own, next(self._arrivals)
        queue = self._queues[not suspicion.is_suspect, request.tenant if is_limited else ""]
        insort(queue, entry := _Pending(rank, time.monotonic(), generation))
        self._places[generation] = queue, entry

    def discard(self, generation: Generation) -> None:
        if place := self._places.pop(generation, None):
            queue, entry = place
            del queue[bisect_left(queue, entry)]

    def start_ready(self) -> None:
        """Start every generation that a worker may take now."""
        if self._places and not self._fleet.candidates:
            if not self._outage_timer:
                self._outage_timer = asyncio.get_running_loop().call_later(0, self._expire)
                self._outage_at = time.monotonic()
            return
        if self._outage_timer:
            self._outage_timer.cancel()
            self._outage_timer = None
        for (is_clear, tenant), queue in sorted(self._queues.items()):
            is_behind_suspects = tenant and is_clear and (False, tenant) in self._queues
            if not is_behind_suspects:  # which are streams, and must not lose their places
                for generation in self._attempts.start(entry.generation for entry in queue):
                    self.discard(generation)
            if not queue:
                del self._queues[is_clear, tenant]
            if tenant:
                self._poll_for(tenant)

    def _poll_for(self, tenant: str) -> None:
        def poll() -> None:
            self._poll_timer = None
            self.start_ready()

        if (True, tenant) not in self._queues and (False, tenant) not in self._queues:
            self._limits.note_next(tenant)
        elif not self._poll_timer:
            self._poll_timer = asyncio.get_running_loop().call_later(_POLL_S, poll)

    def _expire(self) -> None:
        now = time.monotonic()
        if self.awaits_start:
            self._outage_at = now
        for _, added_at, generation in [entry for _, entry in self._places.values()]:
            if max(added_at, self._outage_at) <= now - self._wait_s:
                self._give_up(generation)
        loop = asyncio.get_running_loop()
        self._outage_timer = loop.call_later(_RECHECK_S, self._expire) if self._places else None
