"""The interface between the supervisor and a launcher. A slot is numbered room for one worker."""

from collections.abc import Mapping, Sequence, Set
from typing import Protocol

from pd.worker.spec import LaunchRequest
from router.supervision import Role
from transport.keys import CurveKeys


class Process(Protocol):
    """This stands for all the ranks of a worker, which end together."""

    host: str

    @property
    def pids(self) -> Sequence[int]:
        """The pid of each rank."""

    def cpu_s(self, rank: int) -> float:
        """Return the CPU time that a rank has used, or 0 if that cannot be read from here."""

    def kill(self) -> None: ...

    async def wait(self) -> str:
        """Wait until the process has ended and its resources are free, and return how it ended."""


class Launcher(Protocol):
    address: str  # the address that the supervisor binds

    @property
    def keys(self) -> CurveKeys | None:
        """The keys of all control sockets, or None if a private folder guards them."""

    def assign_slots(self, roles: Mapping[int, Role]) -> Set[int]:
        """Set the cluster's slots and their roles. Return those that lend cores to decode workers.

        After a `SetupError`, nothing has changed.
        """

    async def start(self, launch: LaunchRequest) -> Process:
        """Start one worker, or raise a `SetupError` that tells the user why it cannot start."""

    def close(self) -> None:
        """Release the launcher's resources. All its processes must have ended."""
