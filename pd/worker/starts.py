"""Finding when resumed attempts leave a worker's queue, since only those can have crashed it."""

from itertools import takewhile

from stage.scheduler.sequence import RequestStatus, Sequence


class StartTracker:
    """It looks only at new and at queued resumed attempts, so running ones cost a step nothing."""

    def __init__(self, requests: dict[str, Sequence]) -> None:
        """`requests` are the engine's, in order of arrival."""
        self._requests, self._last_arrival = requests, -1
        self._queued: list[Sequence] = []

    def take_started(self) -> list[str]:
        """Return the log ids of the resumed attempts that were admitted since the last call."""
        newest_first = reversed(self._requests.values())
        if new := list(takewhile(lambda each: each.arrival > self._last_arrival, newest_first)):
            self._last_arrival = new[0].arrival
            self._queued += (each for each in new if each.request.is_resumed)
        if not self._queued:
            return []
        left = [each for each in self._queued if each.status is not RequestStatus.WAITING]
        self._queued = [each for each in self._queued if each.status is RequestStatus.WAITING]
        return [each.request.log_id for each in left if each.status is not RequestStatus.FINISHED]
