"""One worker, as a router knows it."""

from dataclasses import dataclass, field

from router.fleet.load import WorkerLoad
from router.messages import WorkerInfo
from router.supervision import WorkerState, WorkerStatus
from stage.api import EngineStats
from transport.rpc import PendingCalls


@dataclass(eq=False)
class WorkerHandle(WorkerStatus):
    info: WorkerInfo | None = None
    stats: EngineStats = field(default_factory=EngineStats)
    load: WorkerLoad = field(default_factory=WorkerLoad)
    offloaded: set[bytes] = field(default_factory=set)  # the prefix hashes in its host memory
    is_unconfirmed: bool = False  # it has not answered since another worker failed
    has_served: bool | None = None  # a token for this router; None until it is sent a request
    peers: set[str] = field(default_factory=set)  # the workers named to it in an `AddPeer`
    avoided_until: dict[str, float] = field(default_factory=dict)  # by peer whose link has failed
    calls: PendingCalls = field(default_factory=PendingCalls)

    @property
    def pages(self) -> int:
        return self.info.pages if self.info else 0

    @property
    def is_connected(self) -> bool:
        return self.state not in (WorkerState.STARTING, WorkerState.DOWN)
