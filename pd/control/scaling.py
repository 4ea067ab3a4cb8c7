"""Changing a running cluster's shape. New workers are warm before any other gives up its work."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from pd.control.supervisor import Supervisor, WorkerSlot
from router.dispatch.dispatcher import Dispatcher
from router.fleet.workers import Role, WorkerHandle, WorkerState
from stage.api import SetupError

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.05
_REPORT_LAG_S = 0.5  # after which a worker's load shows all that it was sent


class ScalingPlan(NamedTuple):
    added: list[Role]
    changed: dict[WorkerSlot, Role]
    removed: list[WorkerSlot]


def plan(slots: list[WorkerSlot], wanted: Mapping[Role, int]) -> ScalingPlan:
    """Warm workers stay before cold ones, then those in their own role, and then the busiest."""
    lacking, changed = Counter(wanted), dict[WorkerSlot, Role]()
    removed = [slot for slot in slots if slot.task.done()]  # they were given up
    alive = sorted((slot for slot in slots if slot not in removed), key=_work, reverse=True)
    for is_warm in (True, False):
        spare = []
        for slot in alive:
            if (slot.worker.state is WorkerState.READY) == is_warm:
                if lacking[slot.worker.role]:
                    lacking[slot.worker.role] -= 1
                else:
                    spare.append(slot)
        movers = dict(zip(spare, lacking.elements(), strict=False))
        lacking -= Counter(movers.values())
        changed |= movers
        removed += spare[len(movers) :]
    return ScalingPlan(list(lacking.elements()), changed, removed)


def _work(slot: WorkerSlot) -> int:
    return slot.worker.load.streams + len(slot.worker.load.prompts)


def _is_busy(worker: WorkerHandle) -> bool:
    return bool(worker.stats.requests or worker.stats.pages_used or worker.stats.leases)


class Scaler:
    def __init__(self, supervisor: Supervisor, dispatcher: Dispatcher, drain_s: float) -> None:
        self._supervisor, self._dispatcher, self._drain_s = supervisor, dispatcher, drain_s
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def counts(self) -> dict[Role, int]:
        roles = [slot.worker.role for slot in self._supervisor.slots]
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
            for slot, role in changed.items():
                log.warning("%s becomes a %s worker", slot.worker.id, role)
                slot.worker.role = role
            self._supervisor.reassign_slots()
            # Two that trade roles could each be full of exports that wait for the other's room.
            await self._retire(removed, also_migrated=changed)

    async def _grow(self, wanted: Mapping[Role, int]) -> ScalingPlan:
        """Start all that is missing, or none. Loads move meanwhile, so return a fresh plan."""
        new: list[WorkerSlot] = []
        try:
            while (made := plan(self._supervisor.slots, wanted)).added:
                new += (slots := self._supervisor.add(made.added))
                await _warm([slot.worker for slot in slots])
        except SetupError:
            await self._retire(new)
            raise
        return made

    async def _retire(
        self, slots: list[WorkerSlot], also_migrated: Iterable[WorkerSlot] = ()
    ) -> None:
        leaving = [slot.worker for slot in slots if slot.worker.state is WorkerState.READY]
        for worker in leaving:
            log.warning("%s is draining", worker.id)
            worker.state = WorkerState.DRAINING
        self._dispatcher.migrate_from([*leaving, *(slot.worker for slot in also_migrated)])
        if leaving:
            await asyncio.sleep(_REPORT_LAG_S)
            await _until(lambda: not any(map(_is_busy, leaving)), self._drain_s)
        await self._supervisor.remove(slots)


async def _warm(workers: list[WorkerHandle]) -> None:
    await _until(lambda: any(w.failure for w in workers) or all(w.info for w in workers))
    if failed := next((worker for worker in workers if worker.failure), None):
        raise SetupError(f"{failed.id} could not start: {failed.failure}")


async def _until(condition: Callable[[], bool], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_LOOK_EVERY_S)
