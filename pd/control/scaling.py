"""Scaling a running cluster. New workers are ready before any old worker gives up its work."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pd.control.members import Members, WorkerMember
from pd.control.workers import Workers, WorkerSlot
from router.supervision import Role, WorkerState
from stage.api import SetupError

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.05
_REPORT_LAG_S = 0.5  # after this long, a worker's stats include every request that it was sent


class ScalingPlan(NamedTuple):
    added: list[Role]
    changed: dict[WorkerSlot, Role]
    removed: list[WorkerSlot]


def plan(
    slots: list[WorkerSlot], wanted: Mapping[Role, int], degree: Callable[[Role], int]
) -> ScalingPlan:
    """Plan which workers stay, preferring ready ones, then those in a wanted role, then by load.

    A worker can change only to a role of the same degree.
    """
    missing, changed = Counter(wanted), dict[WorkerSlot, Role]()
    removed = [slot for slot in slots if slot.task.done()]  # the supervisor gave up on these
    alive = sorted((slot for slot in slots if slot not in removed), key=_load, reverse=True)
    for is_ready in (True, False):
        spare = []
        for slot in alive:
            if (slot.member.state is WorkerState.READY) == is_ready:
                if missing[slot.member.role]:
                    missing[slot.member.role] -= 1
                else:
                    spare.append(slot)
        for slot in spare:
            if roles := [r for r in missing.elements() if degree(r) == degree(slot.member.role)]:
                missing[roles[0]] -= 1
                changed[slot] = roles[0]
            else:
                removed.append(slot)
    return ScalingPlan(list(missing.elements()), changed, removed)


def _load(slot: WorkerSlot) -> int:
    return slot.member.stats.requests


class Scaler:
    def __init__(self, workers: Workers, members: Members, drain_s: float) -> None:
        self._workers, self._members, self._drain_s = workers, members, drain_s
        self._lock = asyncio.Lock()

    @property
    def counts(self) -> dict[Role, int]:
        roles = [slot.member.role for slot in self._workers.slots]
        return {role: roles.count(role) for role in Role}

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    async def scale(self, changes: Mapping[Role, int]) -> None:
        """Change the worker counts. A failed start changes nothing."""
        async with self._lock:
            wanted = self.counts | dict(changes)
            if not any(wanted.values()):
                raise ValueError("that would leave no worker; keep 1 or more of some role")
            _, changed, removed = await self._grow(wanted)
            for slot, role in changed.items():
                log.warning("%s becomes a %s worker", slot.member.id, role)
                slot.member.role = role
            self._workers.reassign_slots()
            await self._retire(removed)

    async def _grow(self, wanted: Mapping[Role, int]) -> ScalingPlan:
        """Start all missing workers, or none. Return a fresh plan, since loads change meanwhile."""
        new: list[WorkerSlot] = []
        try:
            while (latest := plan(self._workers.slots, wanted, self._workers.degree)).added:
                new += (slots := self._workers.add(latest.added))
                await _wait_until_ready([slot.member for slot in slots])
        except SetupError:
            await self._retire(new)
            raise
        return latest

    async def _retire(self, slots: list[WorkerSlot]) -> None:
        """Drain and remove the slots. The routers move their requests when they learn of it."""
        leaving = [slot.member for slot in slots if slot.member.state is WorkerState.READY]
        for worker in leaving:
            log.warning("%s is draining", worker.id)
            worker.state = WorkerState.DRAINING
        self._members.on_change()
        if leaving:
            await asyncio.sleep(_REPORT_LAG_S)
            await _wait_until(lambda: not any(map(self._is_needed, leaving)), self._drain_s)
        await self._workers.remove(slots)

    def _is_needed(self, worker: WorkerMember) -> bool:
        """Return whether a worker still has work, or pages that its streams will load elsewhere."""
        others = (slot.member.stats.awaited_peers for slot in self._workers.slots)
        has_work = worker.stats.requests or worker.stats.pages_used or worker.stats.leases
        return bool(has_work) or any(worker.id in awaited for awaited in others)


async def _wait_until_ready(workers: list[WorkerMember]) -> None:
    def failed() -> WorkerMember | None:
        return next((worker for worker in workers if worker.failure or worker.obstacle), None)

    await _wait_until(lambda: bool(failed()) or all(worker.info for worker in workers))
    if worker := failed():
        raise SetupError(f"{worker.id} could not start: {worker.failure or worker.obstacle}")


async def _wait_until(condition: Callable[[], bool], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_INTERVAL_S)
