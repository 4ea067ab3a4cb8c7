"""The supervisor starts a worker in each slot, and replaces it when it fails or hangs."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count, islice

from pd.config import ClusterSettings, Config
from pd.control.members import Member, Members
from pd.launchers.base import Launcher, LaunchRequest, Process
from router.supervision import Role
from stage.api import SetupError

log = logging.getLogger(__name__)

_RECOVERY_S = 10  # a worker that stays ready this long has recovered, even if it got no request
_MAX_DOUBLINGS = 3  # of the restart back-off


@dataclass(eq=False)
class WorkerSlot:
    number: int
    worker: Member  # the slot's latest worker, which also holds the slot's role
    process: Process | None = None
    was_ready: bool = False  # a failure is retried only if a worker here has once been ready
    task: asyncio.Task[None] = field(init=False)


class Supervisor:
    def __init__(self, members: Members, launcher: Launcher, config: Config) -> None:
        self.slots: list[WorkerSlot] = []
        self._members, self._launcher, self._config = members, launcher, config
        self.degree = config.cluster.degree
        self._worker_numbers = count()
        self._gave_up = asyncio.Event()
        members.on_failure.append(self._kill)

    def add(self, roles: Iterable[Role]) -> list[WorkerSlot]:
        """Start a worker for each role. Raise `SetupError` if the launcher knows they won't fit."""
        taken, roles = {slot.number for slot in self.slots}, list(roles)
        numbers = islice((number for number in count() if number not in taken), len(roles))
        new = dict(zip(numbers, roles, strict=True))
        self._launcher.assign_slots(self._roles() | new)
        slots = [WorkerSlot(number, self._new_worker(role)) for number, role in new.items()]
        self.slots += slots
        self.reassign_slots()
        for slot in slots:
            slot.task = asyncio.create_task(self._supervise(slot))
        return slots

    async def remove(self, slots: list[WorkerSlot]) -> None:
        """Remove the slots and kill their workers, whose remaining requests resume elsewhere."""
        self.slots = [slot for slot in self.slots if slot not in slots]
        for slot in slots:
            slot.task.cancel()
            self._members.mark_down(slot.worker.id, "it was removed", is_planned=True)
            self._members.remove(slot.worker.id)
        await self._terminate(slots)
        self.reassign_slots()

    def reassign_slots(self) -> None:
        """Tell the launcher the current slots and roles, and note which workers lend cores."""
        lenders = self._launcher.assign_slots(self._roles())
        for slot in self.slots:
            slot.worker.lends_cores = slot.number in lenders
        self._members.announce()

    async def exhausted(self) -> SetupError:
        """Wait until the supervisor has given up on every slot, and return the error to report."""
        while not all(slot.task.done() for slot in self.slots):
            self._gave_up.clear()
            await self._gave_up.wait()
        last = _failure(self.slots[-1].worker)
        return SetupError(f"every worker keeps failing, so the cluster has stopped; {last}")

    async def stop(self) -> None:
        for slot in self.slots:
            slot.task.cancel()
        await self._terminate(self.slots)

    def _roles(self) -> dict[int, Role]:
        return {slot.number: slot.worker.role for slot in self.slots}

    def _new_worker(self, role: Role) -> Member:
        return self._members.add(f"{role}-{next(self._worker_numbers)}", role)

    def _kill(self, worker: Member) -> None:
        for slot in self.slots:
            if slot.worker is worker and slot.process:
                slot.process.kill()

    async def _terminate(self, slots: list[WorkerSlot]) -> None:
        await asyncio.gather(*(slot.task for slot in slots), return_exceptions=True)
        processes = [slot.process for slot in slots if slot.process]
        for process in processes:
            process.kill()
        for process in processes:
            await process.wait()

    async def _supervise(self, slot: WorkerSlot) -> None:
        """Run the slot's worker, and replace it whenever it ends, until restarts stop helping."""
        restarts = failures = 0
        while True:
            worker = slot.worker
            self._members.mark_down(worker.id, await self._run_worker(slot))
            slot.was_ready |= worker.info is not None
            if _has_recovered(worker):
                restarts = failures = 0
            elif worker.has_had_requests:  # a request may be the cause, and must not end the slot
                restarts, seconds = 0, backoff_s(self._config.cluster, failures)
                problem = "%s failed under requests before it served a token; restarting in %g s"
                log.warning(problem, worker.id, seconds)
            if not (self._members.is_in_service and slot.was_ready):
                break
            if restarts == self._config.cluster.max_restarts:
                log.error("giving up after %d restarts that failed: %s", restarts, _failure(worker))
                break
            await asyncio.sleep(backoff_s(self._config.cluster, failures))
            restarts, failures = restarts + 1, failures + 1
            slot.worker = self._new_worker(worker.role)
            slot.worker.lends_cores = worker.lends_cores
            log.warning("starting %s in place of %s", slot.worker.id, worker.id)
            self._members.losses.record_replacement(worker.id, slot.worker.id)
            self._members.remove(worker.id)
        self._gave_up.set()

    async def _run_worker(self, slot: WorkerSlot) -> str:
        """Start the slot's worker, wait until it ends, and return the reason."""
        worker, stage = slot.worker, self._config.stage
        if (
            info := self._members.worker_info
        ):  # a new worker must fit every request already accepted
            stage = replace(stage, max_model_len=info.max_model_len)
        launch = LaunchRequest(
            slot.number,
            worker.id,
            self._members.address,
            stage,
            waits_for_resources=slot.was_ready,
            logs=self._config.cluster.logs,
            degree=self.degree(worker.role),
            role=worker.role,
        )
        try:
            self._members.restore_address()
            slot.process = await self._launcher.start(launch)
        except SetupError as error:
            return str(error)
        except Exception as error:  # any error must reach whoever waits for this worker
            return f"no process could be started: {str(error) or repr(error)}"
        worker.pids, worker.host = slot.process.pids, slot.process.host
        worker.cpu_s = slot.process.cpu_s
        self._members.announce()
        if worker.failure:  # the worker failed before the launcher returned its process
            slot.process.kill()
        exit_reason = await slot.process.wait()
        slot.process = None
        return exit_reason


def backoff_s(settings: ClusterSettings, failures: int) -> float:
    """Return the pause before a restart, after so many in a row that have not lasted."""
    return settings.restart_backoff_s * 2.0 ** min(failures - 1, _MAX_DOUBLINGS) if failures else 0


def _failure(worker: Member) -> str:
    return f"{worker.id} failed because {worker.failure}"


def _has_recovered(worker: Member) -> bool:
    if worker.ready_at is None:
        return False
    return worker.has_served or time.monotonic() - worker.ready_at >= _RECOVERY_S
