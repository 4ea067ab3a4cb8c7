"""The settings that a launcher passes to each process of a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pd.handoff.settings import HandoffSettings
from pd.host.lending import CoreAssignment
from pd.logs import LogSettings
from router.supervision import Role
from stage.models.checkpoint import find_checkpoint
from stage.settings import StageSettings
from transport.keys import CurveKeys

SUPERVISOR_LOST_STATUS = 75  # the status with which a worker ends when it has lost the supervisor


@dataclass(frozen=True)
class GroupSpec:
    """A rank's place among a worker's ranks, and the file descriptors that they all inherit.

    Each holds both ends of every pipe, so none ever breaks: only the launcher ends a group.
    """

    rank: int
    rendezvous: int  # a file in memory, which no other process can name
    calls: list[tuple[int, int]]  # the ends of a pipe from rank 0 to each other rank
    reads: list[tuple[int, int]]  # likewise, between their transfer threads

    @property
    def degree(self) -> int:
        return 1 + len(self.calls)

    @property
    def descriptors(self) -> list[int]:
        return [self.rendezvous, *(end for ends in self.calls + self.reads for end in ends)]

    def own_ends(self, pipes: list[tuple[int, int]]) -> list[int]:
        return [pipes[self.rank - 1][1]] if self.rank else [first for first, _ in pipes]


@dataclass(frozen=True)
class WeightsSource:
    """The weights of an update are in a folder that every node has, or in a commit on the hub."""

    model: str
    revision: str | None = None

    def find(self) -> Path:
        return find_checkpoint(self.model, self.revision, weights=True).folder


@dataclass(frozen=True, kw_only=True)
class LaunchRequest:
    """A launch request is the part of a worker's spec that the supervisor decides."""

    slot: int
    id: str  # never reused
    supervisor: str  # the supervisor's address
    role: Role  # at its start, which sets the default size of its batches
    degree: int
    degrees: Sequence[int]  # of the cluster's roles, which decide how pages are laid out
    timeout_s: float  # a loop that makes no progress for this long counts as stuck
    stage: StageSettings
    handoff: HandoffSettings
    logs: LogSettings
    joins_late: bool = False  # the cluster is already in service
    waits_for_resources: bool = False  # wait without a time limit, since a lost node may come back
    weights: WeightsSource | None = None  # of the latest update, if there has been one


@dataclass(frozen=True, kw_only=True)
class WorkerSpec(LaunchRequest):
    """The launcher adds these fields, which depend on the host."""

    address: str  # the address that the worker binds for its peers
    routers_address: str  # and the one for the routers
    folder: str  # the checkpoint's folder
    memory: int  # the bytes of host memory that this rank may use
    keys: CurveKeys | None = None
    cores: CoreAssignment | None = None  # None if the worker is not pinned to cores
    gpu_sharers: int = 1  # the number of ranks on this rank's GPU, itself included
    group: GroupSpec | None = None  # None at degree 1

    @property
    def rank(self) -> int:
        return self.group.rank if self.group else 0
