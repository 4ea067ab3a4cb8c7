"""What a launcher tells a worker."""

from dataclasses import dataclass

from pd.handoff.settings import HandoffSettings
from stage.settings import StageSettings


@dataclass(frozen=True)
class WorkerSpec:
    id: str  # never reused
    address: str  # where peers reach it
    router: str  # where it reaches the router
    folder: str  # the checkpoint
    cores: tuple[int, ...]
    memory: int  # the bytes that it may use
    stage: StageSettings
    handoff: HandoffSettings
