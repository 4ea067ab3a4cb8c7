"""The monitor records what this router does, and fetches the activity of all routers."""

from router.errors import ApiError
from router.http.service import Service
from router.monitoring import metrics
from router.monitoring.history import History
from router.monitoring.request_log import RequestLog
from router.supervision import Activity, GetActivity, Heartbeat

_ACTIVITY_TIMEOUT_S = 5


class Monitor:
    def __init__(self, service: Service, request_log: RequestLog) -> None:
        self._service, self._request_log = service, request_log
        self._counts, self._history = metrics.Counts(), History()
        service.dispatcher.observers += self._counts, self._history

    def heartbeat(self) -> Heartbeat:
        self._service.dispatcher.report_tokens()
        totals = self._counts.totals(self._service.dispatcher, self._request_log)
        return Heartbeat(totals, self._history.seconds)

    def own_activity(self, records: int) -> Activity:
        dispatcher = self._service.dispatcher
        histories = [self._history.dump(dispatcher.unfinished, records)] if records else []
        waiting = len(dispatcher.limiter)
        return Activity({}, waiting, len(dispatcher.unfinished) - waiting, histories)

    async def activity(self, records: int = 0) -> Activity:
        """Return the activity of all routers, with so many of each one's recent requests."""
        activity: Activity | None = await self._service.supervisor.call(
            GetActivity(records), _ACTIVITY_TIMEOUT_S
        )
        if not activity:
            raise ApiError(503, "the supervisor does not answer")
        return activity

    async def render_metrics(self) -> bytes:
        model, fleet = self._service.model, self._service.fleet
        return metrics.render(model.name, await self.activity(), fleet, model.served_since)
