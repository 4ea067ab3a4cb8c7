"""The relay tells every router about the workers and the other routers, and keeps their state."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from msgspec.structs import replace

from pd.control.members import Members, WorkerMember
from pd.control.response_store import ResponseStore
from pd.worker.messages import RouterDown
from router import supervision
from router.seconds import Seconds, sum_seconds
from router.supervision import Activity, GetActivity, LoadTotals, Totals, sum_totals
from transport.link import Link
from transport.rpc import RpcReply, RpcRequest

_GATHER_S = 0.01  # changes are gathered for this long, and then sent together
_CALL_TIMEOUT_S = 1  # a frozen router holds up the metrics, or the 404 for a response, by so long
_EXIT_GRACE_S = 1  # a worker whose link has broken has usually died, and its exit tells why


@dataclass(eq=False)
class _Subscriber:
    link: Link
    totals: Totals = field(default_factory=dict)
    seconds: Seconds = field(default_factory=dict)
    loads: dict[str, LoadTotals] = field(default_factory=dict)
    has_info_of: set[str] = field(default_factory=set)
    # The workers on which other routers have changed their load.
    stale_others: set[str] = field(default_factory=set)


class Relay:
    def __init__(self, members: Members, describe: Callable[[], dict[str, Any]]) -> None:
        self.is_draining = False
        self._responses = ResponseStore(members.settings.max_stored_bytes)
        self._members, self._describe = members, describe
        self._routers: dict[str, _Subscriber] = {}
        self._retired: Totals = {}  # of the routers that have ended
        self._retired_seconds: Seconds = {}
        self._has_changed = False
        self._stale_stats: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        members.on_change, members.on_failure = self.announce, self.announce_now
        members.on_stats = self._on_stats

    def add(self, name: str, link: Link) -> None:
        workers = self._members.workers
        self._routers[name] = _Subscriber(link, stale_others=set(workers))
        self._stale_stats.update(workers)
        self.announce_now()

    def remove(self, name: str) -> None:
        if router := self._routers.pop(name, None):
            self._retired = sum_totals(self._retired, router.totals)
            self._retired_seconds = sum_seconds(self._retired_seconds, router.seconds)
            self._record_loads(router, router.loads)
            self._members.broadcast(RouterDown(name))
        self.announce()

    def announce(self) -> None:
        self._has_changed = True
        self._flush_soon()

    def announce_now(self) -> None:
        self._has_changed = True
        self.flush()

    def handle(self, name: str, message: object) -> None:
        if not (router := self._routers.get(name)):
            return
        match message:
            case supervision.Heartbeat(totals, seconds):
                router.totals, router.seconds = totals, seconds
            case supervision.LoadReport(workers):
                self._record_loads(router, workers)
            case supervision.WorkerUsed(used, has_served) if used in self._members.workers:
                self._members.workers[used].has_had_requests = True
                self._members.workers[used].has_served |= has_served
            case supervision.StoreResponse():
                self._responses.add(message)
            case supervision.WorkerUnreachable(lost, reason):
                later = asyncio.get_running_loop().call_later
                later(_EXIT_GRACE_S, self._members.mark_down, lost, reason)

    def totals(self) -> Totals:
        return sum_totals(self._retired, *(router.totals for router in self._routers.values()))

    async def activity(self, question: GetActivity) -> Activity:
        """Add up all routers' activity. The totals are kept here, so a router's end lowers none."""
        self.flush()
        answers: list[Activity] = await self.call_all(question, _CALL_TIMEOUT_S)
        self.flush()
        return Activity(
            self.totals(),
            sum(answer.waiting for answer in answers),
            sum(answer.running for answer in answers),
            [history for answer in answers for history in answer.histories],
            sum_seconds(self._retired_seconds, *(each.seconds for each in self._routers.values())),
            list(self._members.losses),
        )

    async def publish(self, **changes: Any) -> None:
        """Change fields of what is served, and wait until every router has been told or is lost."""
        self._members.serving = replace(self._members.serving, **changes)
        self.announce_now()
        await self.call_all(supervision.Flush())

    async def drain(self) -> None:
        self.is_draining = True
        self.announce_now()
        await self.call_all(supervision.WaitUntilIdle())

    async def query_store(self, query: supervision.StoreQuery) -> RpcReply:
        if not isinstance(reply := self._responses.answer(query), supervision.NotFound):
            return reply
        # A router does not wait for a response to be stored, so it may still be on its way here.
        await self.call_all(supervision.Flush(), _CALL_TIMEOUT_S)
        return self._responses.answer(query)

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

    async def call_all(self, request: RpcRequest, timeout_s: float | None = None) -> list[Any]:
        """Return the replies of the routers that answer in time."""
        calls = (router.link.call(request, timeout_s) for router in self._routers.values())
        return list(filter(None, await asyncio.gather(*calls)))

    def _send_cluster(self) -> None:
        members = self._members
        infos = {name: worker.info for name, worker in members.workers.items() if worker.info}
        update = supervision.ClusterUpdate(
            workers=[worker.status for worker in members.workers.values()],
            infos={},
            worker_info=members.worker_info,
            is_in_service=members.is_in_service,
            num_failures=members.num_failures,
            is_draining=self.is_draining,
            description=self._describe(),
            serving=members.serving,
        )
        for router in self._routers.values():
            update.infos = {name: infos[name] for name in infos.keys() - router.has_info_of}
            router.has_info_of = set(infos)
            router.loads = {n: each for n, each in router.loads.items() if n in infos}
            router.link.send(update)

    def _others(self, router: _Subscriber, worker: str) -> LoadTotals:
        others = (each.loads for each in self._routers.values() if each is not router)
        return reduce(
            LoadTotals.plus, (each[worker] for each in others if worker in each), LoadTotals()
        )

    def _record_loads(self, router: _Subscriber, loads: dict[str, LoadTotals]) -> None:
        router.loads |= loads
        for other in self._routers.values():
            if other is not router:
                other.stale_others.update(loads)
        self._flush_soon()

    def _on_stats(self, worker: WorkerMember) -> None:
        self._stale_stats.add(worker.id)
        self._flush_soon()

    def _flush_soon(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_GATHER_S, self.flush)
