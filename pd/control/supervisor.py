"""The loop that replaces a process when it fails, which routers and workers share."""

import asyncio
import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pd.config import ClusterSettings
from pd.control.members import Member
from stage.api import SetupError

log = logging.getLogger(__name__)

MemberT = TypeVar("MemberT", bound=Member)

_MAX_DOUBLINGS = 3  # of the restart back-off


@dataclass(eq=False)
class ProcessSlot(Generic[MemberT]):
    number: int
    member: MemberT  # the latest in this slot
    was_ready: bool = False  # whether an earlier member of this slot became ready
    task: asyncio.Task[None] = field(init=False)


class Supervisor(ABC, Generic[MemberT]):
    """A supervisor keeps slots filled with one kind of process."""

    def __init__(self, kind: str, settings: ClusterSettings) -> None:
        self.slots: list[ProcessSlot[MemberT]] = []
        self._kind, self._settings, self._gave_up = kind, settings, asyncio.Event()

    async def exhausted(self) -> SetupError:
        """Wait until every slot has been given up, and return the error to report."""
        while not all(slot.task.done() for slot in self.slots):
            self._gave_up.clear()
            await self._gave_up.wait()
        last = _failure(self.slots[-1].member)
        return SetupError(f"every {self._kind} keeps failing, so the cluster has stopped; {last}")

    async def stop(self) -> None:
        await self._terminate(self.slots)

    @abstractmethod
    async def _run(self, slot: ProcessSlot[MemberT]) -> bool:
        """Run the slot's member until it has ended, and return whether it may be replaced."""

    @abstractmethod
    def _replace(self, slot: ProcessSlot[MemberT]) -> None:
        """Put a new member in the slot."""

    async def _keep_filled(self, slot: ProcessSlot[MemberT]) -> None:
        """Run the slot's member, and replace it whenever it ends, until restarts stop helping."""
        restarts = failures = 0
        while await self._run(slot):
            if (member := slot.member).has_recovered:
                restarts = failures = 0
            elif member.has_had_requests:  # a request may be the cause, and must not end the slot
                restarts, seconds = 0, self._backoff_s(failures)
                problem = "%s failed under requests before it served a token; restarting in %g s"
                log.warning(problem, member.id, seconds)
            if restarts == self._settings.max_restarts:
                log.error("giving up after %d restarts that failed: %s", restarts, _failure(member))
                break
            await asyncio.sleep(self._backoff_s(failures))
            restarts, failures = restarts + 1, failures + 1
            self._replace(slot)
            log.warning("starting %s in place of %s", slot.member.id, member.id)
            if member.loss:
                member.loss.replacement = slot.member.id
        self._gave_up.set()

    async def _terminate(self, slots: list[ProcessSlot[MemberT]]) -> None:
        for slot in slots:
            slot.task.cancel()
        await asyncio.gather(*(slot.task for slot in slots), return_exceptions=True)
        processes = [slot.member.process for slot in slots if slot.member.process]
        for process in processes:
            process.kill()
        for process in processes:
            await process.wait()

    def _backoff_s(self, failures: int) -> float:
        """Return the pause before a restart, after so many in a row that have not lasted."""
        doublings = min(failures - 1, _MAX_DOUBLINGS)
        return self._settings.restart_backoff_s * 2.0**doublings if failures else 0


def _failure(member: Member) -> str:
    return f"{member.id} failed because {member.failure}"
