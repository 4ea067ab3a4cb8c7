"""Keeping each place in the cluster filled with a worker."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count, islice

from pd.config import Config
from pd.launchers.base import Launcher, Order, Process
from router.fleet.workers import Fleet, Role, Worker
from stage.api import SetupError

log = logging.getLogger(__name__)

_STEADY_S = 10  # ready for this long, a worker has recovered even if it got no request
_MOST_DOUBLINGS = 3


@dataclass(eq=False)
class Place:
    number: int
    worker: Worker  # the latest, whose role is the place's
    process: Process | None = None
    has_worked: bool = False  # until then, a failure is not retried
    keeper: asyncio.Task[None] = field(init=False)


class Supervisor:
    """Tells the fleet when workers start and end, kills those it gives up on, and replaces them."""

    def __init__(self, fleet: Fleet, launcher: Launcher, config: Config) -> None:
        self.places: list[Place] = []
        self._fleet, self._launcher, self._config = fleet, launcher, config
        self._names = count()
        self._gave_up = asyncio.Event()
        fleet.on_loss.append(self._kill)

    def add(self, roles: Iterable[Role]) -> list[Place]:
        """Raises a `SetupError` if the launcher can tell at once that there is no room."""
        taken, roles = {place.number for place in self.places}, list(roles)
        numbers = islice((number for number in count() if number not in taken), len(roles))
        new = dict(zip(numbers, roles, strict=True))
        self._launcher.arrange(self._roles() | new)
        places = [Place(number, self._expect(role)) for number, role in new.items()]
        self.places += places
        self.rearrange()
        for place in places:
            place.keeper = asyncio.create_task(self._keep(place))
        return places

    async def remove(self, places: list[Place]) -> None:
        """Whatever their workers still have is resumed elsewhere."""
        self.places = [place for place in self.places if place not in places]
        for place in places:
            place.keeper.cancel()
            self._fleet.lose(place.worker.id, "it was removed", is_planned=True)
            self._fleet.forget(place.worker.id)
        await self._end(places)
        self.rearrange()

    def rearrange(self) -> None:
        """After a change of places or roles."""
        lenders = self._launcher.arrange(self._roles())
        for place in self.places:
            place.worker.lends = place.number in lenders

    async def exhausted(self) -> SetupError:
        """Returns once every place has been given up."""
        while not all(place.keeper.done() for place in self.places):
            self._gave_up.clear()
            await self._gave_up.wait()
        last = _failure(self.places[-1].worker)
        return SetupError(f"every worker keeps failing, so the cluster has stopped; {last}")

    async def stop(self) -> None:
        for place in self.places:
            place.keeper.cancel()
        await self._end(self.places)

    def _roles(self) -> dict[int, Role]:
        return {place.number: place.worker.role for place in self.places}

    def _expect(self, role: Role) -> Worker:
        return self._fleet.expect(f"{role}-{next(self._names)}", role)

    def _kill(self, worker: Worker, _reason: str) -> None:
        for place in self.places:
            if place.worker is worker and place.process:
                place.process.kill()

    async def _end(self, places: list[Place]) -> None:
        await asyncio.gather(*(place.keeper for place in places), return_exceptions=True)
        processes = [place.process for place in places if place.process]
        for process in processes:
            process.kill()
        for process in processes:
            await process.ended()

    async def _keep(self, place: Place) -> None:
        """Replace the place's worker for as long as that helps."""
        restarts = setbacks = 0
        while True:
            worker = place.worker
            self._fleet.lose(worker.id, await self._live(place))
            place.has_worked |= worker.joined is not None
            if _has_recovered(worker):
                restarts = setbacks = 0
            elif worker.has_had_requests:  # they may be the cause, and must not end the cluster
                restarts = 0
            if not (self._fleet.is_in_service and place.has_worked):
                break
            if restarts == self._config.cluster.max_restarts:
                log.error("giving up after %d restarts that failed: %s", restarts, _failure(worker))
                break
            await asyncio.sleep(self._pause_s(setbacks))
            restarts, setbacks = restarts + 1, setbacks + 1
            place.worker = self._expect(worker.role)
            place.worker.lends = worker.lends
            log.warning("starting %s in place of %s", place.worker.id, worker.id)
            self._fleet.forget(worker.id)
        self._gave_up.set()

    async def _live(self, place: Place) -> str:
        """Start the worker, and tell how it ended."""
        worker, stage = place.worker, self._config.stage
        if tightest := self._fleet.tightest:  # it may be given any request that has been accepted
            stage = replace(stage, max_model_len=tightest.max_model_len)
        order = Order(place.number, worker.id, self._fleet.address, stage, place.has_worked)
        try:
            place.process = await self._launcher.start(order)
        except SetupError as error:
            return str(error)
        except Exception as error:  # whoever waits for this worker must learn of any kind
            return f"no process could be started: {str(error) or repr(error)}"
        worker.pid, worker.host = place.process.pid, place.process.host
        if worker.failure:  # it spoke before the launcher did
            place.process.kill()
        ending = await place.process.ended()
        place.process = None
        return ending

    def _pause_s(self, setbacks: int) -> float:
        doublings = min(setbacks - 1, _MOST_DOUBLINGS)
        return self._config.cluster.restart_backoff_s * 2.0**doublings if setbacks else 0


def _failure(worker: Worker) -> str:
    return f"{worker.id} failed because {worker.failure}"


def _has_recovered(worker: Worker) -> bool:
    if worker.joined_at is None:
        return False
    return worker.has_served or time.monotonic() - worker.joined_at >= _STEADY_S
