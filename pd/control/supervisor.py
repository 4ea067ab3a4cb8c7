"""Keeping each place in the cluster filled with a worker."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count, islice

from pd.config import Config
from pd.launchers.base import Launcher, LaunchRequest, Process
from router.fleet.workers import Fleet, Role, WorkerHandle
from stage.api import SetupError

log = logging.getLogger(__name__)

_STEADY_S = 10  # ready for this long, a worker has recovered even if it got no request
_MOST_DOUBLINGS = 3


@dataclass(eq=False)
class WorkerSlot:
    number: int
    worker: WorkerHandle  # the latest, whose role is the place's
    process: Process | None = None
    has_worked: bool = False  # until then, a failure is not retried
    task: asyncio.Task[None] = field(init=False)


class Supervisor:
    """Tells the fleet when workers start and end, kills those it gives up on, and replaces them."""

    def __init__(self, fleet: Fleet, launcher: Launcher, config: Config) -> None:
        self.slots: list[WorkerSlot] = []
        self._fleet, self._launcher, self._config = fleet, launcher, config
        self._names = count()
        self._gave_up = asyncio.Event()
        fleet.on_failure.append(self._kill)

    def add(self, roles: Iterable[Role]) -> list[WorkerSlot]:
        """Raises a `SetupError` if the launcher can tell at once that there is no room."""
        taken, roles = {slot.number for slot in self.slots}, list(roles)
        numbers = islice((number for number in count() if number not in taken), len(roles))
        new = dict(zip(numbers, roles, strict=True))
        self._launcher.assign_slots(self._roles() | new)
        slots = [WorkerSlot(number, self._expect(role)) for number, role in new.items()]
        self.slots += slots
        self.reassign_slots()
        for slot in slots:
            slot.task = asyncio.create_task(self._keep(slot))
        return slots

    async def remove(self, slots: list[WorkerSlot]) -> None:
        """Whatever their workers still have is resumed elsewhere."""
        self.slots = [slot for slot in self.slots if slot not in slots]
        for slot in slots:
            slot.task.cancel()
            self._fleet.mark_down(slot.worker.id, "it was removed", is_planned=True)
            self._fleet.remove(slot.worker.id)
        await self._end(slots)
        self.reassign_slots()

    def reassign_slots(self) -> None:
        """After a change of places or roles."""
        lenders = self._launcher.assign_slots(self._roles())
        for slot in self.slots:
            slot.worker.lends_cores = slot.number in lenders

    async def exhausted(self) -> SetupError:
        """Returns once every place has been given up."""
        while not all(slot.task.done() for slot in self.slots):
            self._gave_up.clear()
            await self._gave_up.wait()
        last = _failure(self.slots[-1].worker)
        return SetupError(f"every worker keeps failing, so the cluster has stopped; {last}")

    async def stop(self) -> None:
        for slot in self.slots:
            slot.task.cancel()
        await self._end(self.slots)

    def _roles(self) -> dict[int, Role]:
        return {slot.number: slot.worker.role for slot in self.slots}

    def _expect(self, role: Role) -> WorkerHandle:
        return self._fleet.add(f"{role}-{next(self._names)}", role)

    def _kill(self, worker: WorkerHandle, _reason: str) -> None:
        for slot in self.slots:
            if slot.worker is worker and slot.process:
                slot.process.kill()

    async def _end(self, slots: list[WorkerSlot]) -> None:
        await asyncio.gather(*(slot.task for slot in slots), return_exceptions=True)
        processes = [slot.process for slot in slots if slot.process]
        for process in processes:
            process.kill()
        for process in processes:
            await process.wait()

    async def _keep(self, slot: WorkerSlot) -> None:
        """Replace the place's worker for as long as that helps."""
        restarts = setbacks = 0
        while True:
            worker = slot.worker
            self._fleet.mark_down(worker.id, await self._live(slot))
            slot.has_worked |= worker.info is not None
            if _has_recovered(worker):
                restarts = setbacks = 0
            elif worker.has_had_requests:  # they may be the cause, and must not end the cluster
                restarts = 0
            if not (self._fleet.is_in_service and slot.has_worked):
                break
            if restarts == self._config.cluster.max_restarts:
                log.error("giving up after %d restarts that failed: %s", restarts, _failure(worker))
                break
            await asyncio.sleep(self._pause_s(setbacks))
            restarts, setbacks = restarts + 1, setbacks + 1
            slot.worker = self._expect(worker.role)
            slot.worker.lends_cores = worker.lends_cores
            log.warning("starting %s in place of %s", slot.worker.id, worker.id)
            self._fleet.remove(worker.id)
        self._gave_up.set()

    async def _live(self, slot: WorkerSlot) -> str:
        """Start the worker, and tell how it ended."""
        worker, stage = slot.worker, self._config.stage
        if info := self._fleet.worker_info:  # it may be given any request that has been accepted
            stage = replace(stage, max_model_len=info.max_model_len)
        launch = LaunchRequest(slot.number, worker.id, self._fleet.address, stage, slot.has_worked)
        try:
            slot.process = await self._launcher.start(launch)
        except SetupError as error:
            return str(error)
        except Exception as error:  # whoever waits for this worker must learn of any kind
            return f"no process could be started: {str(error) or repr(error)}"
        worker.pid, worker.host = slot.process.pid, slot.process.host
        if worker.failure:  # it spoke before the launcher did
            slot.process.kill()
        ending = await slot.process.wait()
        slot.process = None
        return ending

    def _pause_s(self, setbacks: int) -> float:
        doublings = min(setbacks - 1, _MOST_DOUBLINGS)
        return self._config.cluster.restart_backoff_s * 2.0**doublings if setbacks else 0


def _failure(worker: WorkerHandle) -> str:
    return f"{worker.id} failed because {worker.failure}"


def _has_recovered(worker: WorkerHandle) -> bool:
    if worker.ready_at is None:
        return False
    return worker.has_served or time.monotonic() - worker.ready_at >= _STEADY_S
