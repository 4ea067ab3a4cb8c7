"""The monitor records what this router does, and fetches the activity of all routers."""

from typing import Any

from router.errors import ApiError
from router.http.service import Service
from router.monitoring import metrics
from router.monitoring.history import History
from router.monitoring.lateness import Lateness
from router.monitoring.request_log import RequestLog
from router.monitoring.scrape import Scrape
from router.supervision import Activity, Explain, Explained, Explanation, GetActivity, Heartbeat
from transport.rpc import RpcRequest

_TIMEOUT_S = 5


class Monitor:
    def __init__(self, service: Service, request_log: RequestLog) -> None:
        self._service, self._request_log = service, request_log
        self._counts, self._history = metrics.Counts(), History()
        self._lateness = Lateness()
        service.dispatcher.observers += self._counts, self._history

    async def watch(self) -> None:
        await self._lateness.watch(lambda: bool(self._service.dispatcher.unfinished))

    def heartbeat(self) -> Heartbeat:
        self._service.dispatcher.report_tokens()
        totals = self._counts.totals(self._service.dispatcher, self._request_log)
        totals["router_seconds"] = [self._lateness.behind_s, self._lateness.active_s]
        return Heartbeat(totals, self._history.seconds)

    def own_activity(self, records: int) -> Activity:
        dispatcher = self._service.dispatcher
        histories = [self._history.dump(dispatcher.unfinished, records)] if records else []
        waiting = len(dispatcher.limiter)
        return Activity({}, waiting, len(dispatcher.unfinished) - waiting, histories)

    async def activity(self, records: int = 0) -> Activity:
        """Return the activity of all routers, with so many of each one's recent requests."""
        activity: Activity = await self._ask(GetActivity(records))
        return activity

    async def explain(self, seconds: float) -> Explanation:
        explained: Explained = await self._ask(Explain(seconds))
        return explained.explanation

    async def render_metrics(self, shows_tenants: bool) -> bytes:
        service = self._service
        scrape = Scrape(service.settings.metrics_prefix, service.model.name)
        scrape.add_counts(
            activity := await self.activity(), service.fleet, service.model.served_since
        )
        scrape.add_workers(service.fleet)
        if shows_tenants:
            scrape.add_tenants(activity.totals, service.fleet)
        return scrape.render()

    async def _ask(self, question: RpcRequest) -> Any:
        if reply := await self._service.supervisor.call(question, _TIMEOUT_S):
            return reply
        raise ApiError(503, "the supervisor does not answer")
