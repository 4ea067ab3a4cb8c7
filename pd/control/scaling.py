"""Changing a running cluster's shape. New workers are warm before any other gives up its work."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from pd.control.supervisor import Place, Supervisor
from router.dispatch.dispatcher import Dispatcher
from router.fleet.workers import Role, State, Worker
from router.messages import Load
from stage.api import SetupError

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.05
_REPORT_LAG_S = 0.5  # after which a worker's load shows all that it was sent


class Plan(NamedTuple):
    added: list[Role]
    changed: dict[Place, Role]
    removed: list[Place]


def plan(places: list[Place], wanted: Mapping[Role, int]) -> Plan:
    """Warm workers stay before cold ones, then those in their own role, and then the busiest."""
    lacking, changed = Counter(wanted), dict[Place, Role]()
    removed = [place for place in places if place.keeper.done()]  # they were given up
    alive = sorted((place for place in places if place not in removed), key=_work, reverse=True)
    for is_warm in (True, False):
        spare = []
        for place in alive:
            if (place.worker.state is State.READY) == is_warm:
                if lacking[place.worker.role]:
                    lacking[place.worker.role] -= 1
                else:
                    spare.append(place)
        movers = dict(zip(spare, lacking.elements(), strict=False))
        lacking -= Counter(movers.values())
        changed |= movers
        removed += spare[len(movers) :]
    return Plan(list(lacking.elements()), changed, removed)


def _work(place: Place) -> int:
    return place.worker.ledger.streams + len(place.worker.ledger.prompts)


class Scaler:
    def __init__(self, supervisor: Supervisor, dispatcher: Dispatcher, drain_s: float) -> None:
        self._supervisor, self._dispatcher, self._drain_s = supervisor, dispatcher, drain_s
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def counts(self) -> dict[Role, int]:
        roles = [place.worker.role for place in self._supervisor.places]
        return {role: roles.count(role) for role in Role}

    async def scale(self, changes: Mapping[Role, int]) -> None:
        """It goes on if its caller leaves. A `SetupError` means that the shape is as it was."""
        self._tasks.add(task := asyncio.create_task(self._scale(changes)))
        task.add_done_callback(self._tasks.discard)
        await asyncio.wait([task])
        if task.cancelled():
            raise SetupError("the cluster is stopping")
        task.result()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _scale(self, changes: Mapping[Role, int]) -> None:
        async with self._one_at_a_time:
            wanted = self.counts | dict(changes)
            if not any(wanted.values()):
                raise ValueError("that would leave no worker; keep 1 or more of some role")
            _, changed, removed = await self._grow(wanted)
            for place, role in changed.items():
                log.warning("%s becomes a %s worker", place.worker.id, role)
                place.worker.role = role
            self._supervisor.rearrange()
            # Two that trade roles could each be full of exports that wait for the other's room.
            await self._retire(removed, also_vacated=changed)

    async def _grow(self, wanted: Mapping[Role, int]) -> Plan:
        """Start all that is missing, or none. Loads move meanwhile, so return a fresh plan."""
        new: list[Place] = []
        try:
            while (made := plan(self._supervisor.places, wanted)).added:
                new += (places := self._supervisor.add(made.added))
                await _warm([place.worker for place in places])
        except SetupError:
            await self._retire(new)
            raise
        return made

    async def _retire(self, places: list[Place], also_vacated: Iterable[Place] = ()) -> None:
        leaving = [place.worker for place in places if place.worker.state is State.READY]
        for worker in leaving:
            log.warning("%s is draining", worker.id)
            worker.state = State.DRAINING
        self._dispatcher.vacate([*leaving, *(place.worker for place in also_vacated)])
        if leaving:
            await asyncio.sleep(_REPORT_LAG_S)
            await _until(lambda: all(each.load == Load() for each in leaving), self._drain_s)
        await self._supervisor.remove(places)


async def _warm(workers: list[Worker]) -> None:
    await _until(lambda: any(w.failure for w in workers) or all(w.joined for w in workers))
    if failed := next((worker for worker in workers if worker.failure), None):
        raise SetupError(f"{failed.id} could not start: {failed.failure}")


async def _until(condition: Callable[[], bool], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_LOOK_EVERY_S)
