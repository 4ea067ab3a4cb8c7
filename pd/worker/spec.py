"""What a launcher tells a worker."""

from dataclasses import dataclass

from pd.handoff.settings import HandoffSettings
from pd.host.lending import CoreAssignment
from stage.settings import StageSettings
from transport.keys import CurveKeys

ROUTER_LOST_STATUS = 75  # the status with which a worker ends when it has lost the router


@dataclass(frozen=True)
class WorkerSpec:
    id: str  # never reused
    address: str  # to bind, for its peers
    router: str  # where it reaches the router
    keys: CurveKeys | None
    launcher: int  # the process that it must not outlive
    timeout_s: float  # after which one of its loops counts as stuck
    folder: str  # the checkpoint
    cores: CoreAssignment | None  # if it has cores of its own
    memory: int  # the bytes of the host's that it may use
    gpu_sharers: int  # the workers on its GPU, itself included
    stage: StageSettings
    handoff: HandoffSettings
