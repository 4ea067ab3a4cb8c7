"""The workers' slots, which a launcher fills."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from itertools import count, islice

from pd.config import Config
from pd.control.members import Members, WorkerMember
from pd.control.supervisor import ProcessSlot, Supervisor
from pd.launchers.base import Launcher
from pd.worker.spec import LaunchRequest
from router.supervision import Role
from stage.api import SetupError

WorkerSlot = ProcessSlot[WorkerMember]


class Workers(Supervisor[WorkerMember]):
    def __init__(self, members: Members, launcher: Launcher, config: Config) -> None:
        super().__init__("worker", config.cluster)
        self._members, self._launcher, self._config = members, launcher, config
        self.degree, self._numbers = config.cluster.degree, count()

    def add(self, roles: Iterable[Role]) -> list[WorkerSlot]:
        """Start a worker for each role. Raise `SetupError` if the launcher knows they won't fit."""
        taken, roles = {slot.number for slot in self.slots}, list(roles)
        numbers = islice((number for number in count() if number not in taken), len(roles))
        new = dict(zip(numbers, roles, strict=True))
        self._launcher.assign_slots(self._roles() | new)
        slots = [ProcessSlot(number, self._new_worker(role)) for number, role in new.items()]
        self.slots += slots
        self.reassign_slots()
        for slot in slots:
            slot.task = asyncio.create_task(self._keep_filled(slot))
        return slots

    async def remove(self, slots: list[WorkerSlot]) -> None:
        """Remove the slots and kill their workers, whose remaining requests resume elsewhere."""
        self.slots = [slot for slot in self.slots if slot not in slots]
        for slot in slots:
            self._members.mark_down(slot.member.id, "it was removed", is_planned=True)
            self._members.remove(slot.member.id)
        await self._terminate(slots)
        self.reassign_slots()

    def reassign_slots(self) -> None:
        """Tell the launcher the current slots and roles, and note which workers lend cores."""
        lenders = self._launcher.assign_slots(self._roles())
        for slot in self.slots:
            slot.member.lends_cores = slot.number in lenders
        self._members.on_change()

    def _roles(self) -> dict[int, Role]:
        return {slot.number: slot.member.role for slot in self.slots}

    def _new_worker(self, role: Role) -> WorkerMember:
        return self._members.add(f"{role}-{next(self._numbers)}", role)

    def _replace(self, slot: WorkerSlot) -> None:
        ended, slot.member = slot.member, self._new_worker(slot.member.role)
        slot.member.lends_cores = ended.lends_cores
        self._members.remove(ended.id)

    async def _run(self, slot: WorkerSlot) -> bool:
        """A failed worker is replaced only if one in its slot has once been ready."""
        self._members.mark_down(slot.member.id, await self._run_process(slot))
        slot.was_ready |= slot.member.info is not None
        return self._members.is_in_service and slot.was_ready

    async def _run_process(self, slot: WorkerSlot) -> str:
        """Start the slot's worker, wait until it ends, and return the reason."""
        worker, config, info = slot.member, self._config, self._members.worker_info
        worker.known_updates = self._members.num_updates
        # A new worker must fit every request that has been accepted.
        stage = replace(config.stage, max_model_len=info.max_model_len) if info else config.stage
        launch = LaunchRequest(
            slot=slot.number,
            id=worker.id,
            supervisor=self._members.address,
            role=worker.role,
            degree=self.degree(worker.role),
            degrees=config.cluster.degrees,
            timeout_s=config.router.worker_timeout_s,
            stage=stage,
            handoff=config.handoff,
            logs=config.cluster.logs,
            joins_late=self._members.is_in_service,
            waits_for_resources=slot.was_ready,
            weights=self._members.source,
        )
        try:
            self._members.restore_address()
            worker.process = process = await self._launcher.start(launch)
        except SetupError as error:
            return str(error)
        except Exception as error:  # any error must reach whoever waits for this worker
            return f"no process could be started: {str(error) or repr(error)}"
        worker.pids, worker.host, worker.cpu_s = process.pids, process.host, process.cpu_s
        self._members.on_change()
        if worker.failure:  # the worker failed before the launcher returned its process
            process.kill()
        exit_reason = await process.wait()
        worker.process = None
        return exit_reason
