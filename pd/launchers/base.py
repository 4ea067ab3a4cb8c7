"""What the supervisor needs of a launcher. A *place* is room for one worker, known by a number."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Protocol

from router.fleet.workers import Role
from stage.settings import StageSettings
from transport.keys import CurveKeys


@dataclass(frozen=True)
class LaunchRequest:
    """For one worker."""

    slot: int
    name: str  # never reused
    router: str  # where it reaches the router
    stage: StageSettings
    waits_for_resources: bool = (
        False  # it waits for room without limit, since a lost node may come back
    )


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    @property
    def host(self) -> str: ...

    def kill(self) -> None: ...

    async def wait(self) -> str:
        """Wait until all that it held is free, and tell how it ended."""


class Launcher(Protocol):
    @property
    def address(self) -> str:
        """For the router to bind."""

    @property
    def keys(self) -> CurveKeys | None:
        """Of all control sockets, unless their folder guards them."""

    def assign_slots(self, roles: Mapping[int, Role]) -> Set[int]:
        """These are the places from now on. Return those that lend their cores while idle.

        If it raises a `SetupError`, nothing has changed.
        """

    async def start(self, launch: LaunchRequest) -> Process:
        """A `SetupError` tells the user why not."""

    def close(self) -> None:
        """Once its processes have ended."""
