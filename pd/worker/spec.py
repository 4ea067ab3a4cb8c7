"""The settings that a launcher passes to a worker process."""

from dataclasses import dataclass

from pd.handoff.settings import HandoffSettings
from pd.host.lending import CoreAssignment
from pd.logs import LogSettings
from stage.settings import StageSettings
from transport.keys import CurveKeys

ROUTER_LOST_STATUS = 75  # the status with which a worker ends when it has lost the router


@dataclass(frozen=True)
class WorkerSpec:
    id: str  # never reused
    address: str  # the address that the worker binds for its peers
    router: str  # the router's address
    keys: CurveKeys | None
    launcher: int  # the pid of the process that the worker must not outlive
    timeout_s: float  # a loop that makes no progress for this long counts as stuck
    folder: str  # the checkpoint's folder
    cores: CoreAssignment | None  # None if the worker is not pinned to cores
    memory: int  # the bytes of host memory that the worker may use
    gpu_sharers: int  # the number of workers on the worker's GPU, itself included
    stage: StageSettings
    handoff: HandoffSettings
    logs: LogSettings
