"""Samples what the workers' sequences are waiting for, and gives the means of a recent period.

By Little's law, the mean number of sequences that wait for a thing is the time that it costs all
requests together. So these counts say both what is short, and what more of it would gain.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple, Self

from pd.control.members import Members, WorkerMember
from router.supervision import MAX_PERIOD_S, Role, Totals, WorkerState
from stage.api import EngineStats

_TICK_S = 0.5
_CROWDED = 0.5  # the share of a step that its rows must take, for the streams to hold each other up
# The routers' totals of which a period has the growth.
_INTERVALS = "queue", "prefill", "transfer", "decode"
_TOTAL_NAMES = *(f"request_{name}_time_seconds" for name in _INTERVALS), "router_seconds"


class RoleLoad(NamedTuple):
    """A role's load, summed over its workers. All but the first two are numbers of sequences."""

    workers: float = 0
    used: float = 0  # devices' worth of time that grows with the load, or of room if that is more
    unhindered: float = 0  # the sequences that there would be if none held up another
    sequences: float = 0
    behind_prompts: float = 0
    behind_streams: float = 0
    lacking_pages: float = 0
    lacking_slots: float = 0
    behind_importers: float = 0
    reading: float = 0  # reads of KV that are under way

    @classmethod
    def sum(cls, loads: Iterable["RoleLoad"], factor: float = 1) -> Self:
        return cls(*(factor * sum(column) for column in zip(*loads, strict=True)))


class Period(NamedTuple):
    seconds: float
    loads: dict[Role, RoleLoad]  # the means
    intervals: dict[str, tuple[float, float]]  # the requests that have had each, and its sum
    router_behind_s: float  # for which a router's event loop was late
    router_active_s: float  # for which it was late or had requests


class _Sample(NamedTuple):
    at: float
    loads: dict[Role, RoleLoad]
    totals: list[tuple[float, float]]


class Pressure:
    def __init__(self, members: Members, totals: Callable[[], Totals]) -> None:
        self._members, self._totals = members, totals
        self._samples = deque[_Sample](maxlen=round(MAX_PERIOD_S / _TICK_S) + 1)
        self._before: dict[WorkerMember, EngineStats] = {}
        self._sample()

    async def run(self) -> None:
        self._samples.clear()  # so that no period has the time of the start
        while True:
            self._sample()
            await asyncio.sleep(_TICK_S)

    def _sample(self) -> None:
        now, totals = time.monotonic(), self._totals()
        seconds = now - self._samples[-1].at if self._samples else _TICK_S
        ready = [each for each in self._members.admitted if each.state is WorkerState.READY]
        loads = {
            role: RoleLoad.sum(self._load(each, seconds) for each in ready if each.role is role)
            for role in Role
        }
        cells = (totals.get(name, [0.0]) for name in _TOTAL_NAMES)
        self._samples.append(_Sample(now, loads, [(sum(each[:-1]), each[-1]) for each in cells]))
        self._before = {worker: worker.stats for worker in self._members.admitted}

    def period(self, seconds: float) -> Period:
        """Return the means of the last `seconds`, or of as many as the cluster has run."""
        *samples, first = islice(reversed(self._samples), max(1, round(seconds / _TICK_S)) + 1)
        last, share = (samples or [first])[0], 1 / max(1, len(samples))
        loads = {role: RoleLoad.sum((each.loads[role] for each in samples), share) for role in Role}
        pairs = zip(last.totals, first.totals, strict=True)
        *intervals, router = ((new[0] - old[0], new[1] - old[1]) for new, old in pairs)
        return Period(
            last.at - first.at, loads, dict(zip(_INTERVALS, intervals, strict=True)), *router
        )

    def _load(self, worker: WorkerMember, seconds: float) -> RoleLoad:
        assert worker.info is not None
        stats, before = worker.stats, self._before.get(worker, worker.stats)
        now, earlier = stats.demand, before.demand
        busy_s = now.busy_s - earlier.busy_s
        rows_s = max(0, busy_s - (now.bare_s - earlier.bare_s))
        stretch = rows_s / busy_s if busy_s and now.streams > 1 else 0
        slots = worker.info.settings["max_num_seqs"]
        room = max(stats.pages_used / worker.info.pages, now.streams / slots) if now.streams else 0
        waiting = now.lacking_pages + now.lacking_slots + now.behind_importers
        return RoleLoad(
            workers=1,
            used=max(rows_s / seconds, room),
            unhindered=min(1, now.prompts) + now.streams - (now.streams - 1) * stretch,
            sequences=now.prompts + now.streams + waiting,
            behind_prompts=max(0, now.prompts - 1),
            behind_streams=(now.streams - 1) * stretch * (stretch >= _CROWDED),
            lacking_pages=now.lacking_pages,
            lacking_slots=now.lacking_slots,
            behind_importers=now.behind_importers,
            reading=(stats.transfer_s - before.transfer_s) / seconds,
        )
