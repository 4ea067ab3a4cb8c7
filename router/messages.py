"""What the router and a worker say to each other."""

from dataclasses import dataclass
from typing import Any

from stage.api import Costs, EngineStats, LoopLimits, Output, Request, StepRecord
from transport.codec import Codec
from transport.memory import PeerInfo

ROUTER = "router"  # its name on the channel
HEARTBEAT_SUFFIX = " pulse"  # follows a worker's id in the name of its channel for beats
HEARTBEAT_INTERVAL_S = 0.5


def start_timeout_s(timeout_s: float) -> float:
    """Before a worker is warm. Loading a library from a cold disk holds up all threads."""
    return max(timeout_s, 60)


# To a worker.


@dataclass(frozen=True)
class Submit:
    """Requests that arrived together, and so should share a batch."""

    requests: list[Request]


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class AddPeer:
    """Sent once, ahead of the first request that imports from `peer`."""

    peer: str
    peer_info: PeerInfo


@dataclass(frozen=True)
class PeerDown:
    """The worker answers with a `Heartbeat`, since it may have failed too."""

    peer: str


@dataclass(frozen=True)
class GetSteps:
    pass


# From a worker.


@dataclass(frozen=True)
class StartupStep:
    text: str


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class WorkerInfo:
    """The worker is warm. It is let in only if its signature equals that of the others."""

    signature: dict[str, str]
    peer_info: PeerInfo
    settings: dict[str, Any]  # its engine's, with every automatic value filled in
    pages: int
    max_model_len: int
    limits: LoopLimits
    vocab: int
    costs: Costs
    gap_target: float | None = None
    caches_prefixes: bool = True


@dataclass(frozen=True)
class CacheEvents:
    """The prefixes that have come into its cache (True), or have left it."""

    prefixes: dict[bytes, bool]


@dataclass(frozen=True)
class Outputs:
    outputs: list[Output]


@dataclass(frozen=True)
class RecentSteps:
    latest: list[StepRecord]


@dataclass(frozen=True)
class FatalError:
    """The worker cannot start or cannot go on, and asks to be ended."""

    reason: str


CODEC = Codec(
    5,
    *(Submit, Abort, AddPeer, PeerDown, GetSteps),
    *(
        StartupStep,
        Heartbeat,
        WorkerInfo,
        EngineStats,
        CacheEvents,
        Outputs,
        RecentSteps,
        FatalError,
    ),
)
