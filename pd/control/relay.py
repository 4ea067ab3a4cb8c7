"""Keeps every router up to date with the workers and with the other routers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from pd.control.members import Member, Members
from pd.worker.messages import RouterDown
from router import supervision
from router.seconds import Seconds, sum_seconds
from router.supervision import Activity, Booking, Survey, Totals, sum_totals
from transport.link import Link

_GATHER_S = 0.01  # news is held for so long, and then sent together
_SURVEY_TIMEOUT_S = 1
_EXIT_GRACE_S = 1  # a worker whose link has broken has usually died, and its exit tells why


@dataclass(eq=False)
class _Subscriber:
    link: Link
    totals: Totals = field(default_factory=dict)
    seconds: Seconds = field(default_factory=dict)
    bookings: dict[str, Booking] = field(default_factory=dict)
    has_info_of: set[str] = field(default_factory=set)
    stale_others: set[str] = field(default_factory=set)  # workers that other routers have booked


class Relay:
    def __init__(self, members: Members, describe: Callable[[], dict[str, Any]]) -> None:
        self.is_draining, self.losses = False, members.losses
        self._members, self._describe = members, describe
        self._routers: dict[str, _Subscriber] = {}
        self._retired: Totals = {}  # of the routers that have ended
        self._retired_seconds: Seconds = {}
        self._has_changed = False
        self._stale_stats: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        members.on_change.append(self.announce)
        members.on_stats.append(self._on_stats)
        members.on_failure.append(self._on_failure)

    def add(self, name: str, link: Link) -> None:
        workers = self._members.workers
        self._routers[name] = _Subscriber(link, stale_others=set(workers))
        self._stale_stats.update(workers)
        self._has_changed = True
        self.flush()

    def remove(self, name: str) -> None:
        if router := self._routers.pop(name, None):
            self._retired = sum_totals(self._retired, router.totals)
            self._retired_seconds = sum_seconds(self._retired_seconds, router.seconds)
            self._book(router, router.bookings)
            self._members.broadcast(RouterDown(name))
        self.announce()

    def announce(self) -> None:
        self._has_changed = True
        self._flush_soon()

    def handle(self, name: str, message: object) -> None:
        if not (router := self._routers.get(name)):
            return
        match message:
            case supervision.Beat(totals, seconds):
                router.totals, router.seconds = totals, seconds
            case supervision.Bookings(workers):
                self._book(router, workers)
            case supervision.WorkerUsed(used, has_served) if used in self._members.workers:
                self._members.workers[used].has_had_requests = True
                self._members.workers[used].has_served |= has_served
            case supervision.WorkerUnreachable(lost, reason):
                later = asyncio.get_running_loop().call_later
                later(_EXIT_GRACE_S, self._members.mark_down, lost, reason)

    async def survey(self, question: Survey) -> Activity:
        """Add up all routers' activity. No total falls, since each has passed through here."""
        self.flush()
        calls = [r.link.call(question, _SURVEY_TIMEOUT_S) for r in self._routers.values()]
        answers: list[Activity] = list(filter(None, await asyncio.gather(*calls)))
        self.flush()
        return Activity(
            sum_totals(self._retired, *(router.totals for router in self._routers.values())),
            sum(answer.waiting for answer in answers),
            sum(answer.running for answer in answers),
            [history for answer in answers for history in answer.histories],
            sum_seconds(self._retired_seconds, *(each.seconds for each in self._routers.values())),
            list(self.losses.recent),
        )

    async def drain(self) -> None:
        self.is_draining = self._has_changed = True
        self.flush()
        links = [router.link for router in self._routers.values()]
        await asyncio.gather(*(link.call(supervision.WaitUntilIdle()) for link in links))

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._has_changed and self._routers:
            self._send_cluster()
        workers = self._members.workers
        stats = {name: workers[name].stats for name in self._stale_stats if name in workers}
        for router in self._routers.values():
            others = {name: self._others(router, name) for name in router.stale_others}
            if stats or others:
                router.link.send(supervision.LoadUpdate(stats, others))
            router.stale_others.clear()
        self._has_changed = False
        self._stale_stats.clear()

    def _send_cluster(self) -> None:
        members, description = self._members, self._describe()
        statuses = [worker.status for worker in members.workers.values()]
        infos = {name: worker.info for name, worker in members.workers.items() if worker.info}
        state = members.worker_info, members.is_in_service, members.num_failures, self.is_draining
        for router in self._routers.values():
            new = {name: infos[name] for name in infos.keys() - router.has_info_of}
            router.has_info_of = set(infos)
            router.bookings = {n: each for n, each in router.bookings.items() if n in infos}
            router.link.send(supervision.ClusterUpdate(statuses, new, *state, description))

    def _others(self, router: _Subscriber, worker: str) -> Booking:
        others = (each.bookings for each in self._routers.values() if each is not router)
        return reduce(Booking.plus, (each[worker] for each in others if worker in each), Booking())

    def _book(self, router: _Subscriber, bookings: dict[str, Booking]) -> None:
        router.bookings |= bookings
        for other in self._routers.values():
            if other is not router:
                other.stale_others.update(bookings)
        self._flush_soon()

    def _on_stats(self, worker: Member) -> None:
        self._stale_stats.add(worker.id)
        self._flush_soon()

    def _on_failure(self, _: Member) -> None:
        self._has_changed = True
        self.flush()

    def _flush_soon(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_GATHER_S, self.flush)
