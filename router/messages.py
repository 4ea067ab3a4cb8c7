"""The messages between the router and a worker."""

from dataclasses import dataclass
from typing import Any

from stage.api import Costs, EngineStats, LoopLimits, Output, Request, StepRecord
from transport.codec import Codec
from transport.memory import PeerInfo

ROUTER = "router"  # the router's name on the channel
HEARTBEAT_SUFFIX = " heartbeat"  # appended to a worker's id to name its heartbeat channel
HEARTBEAT_INTERVAL_S = 0.5


def rank_name(worker: str, rank: int) -> str:
    """Return the name of one of a worker's processes. Each sends heartbeats and fatal errors."""
    return f"{worker}@{rank}" if rank else worker


def parse_sender(sender: str) -> tuple[str, int]:
    """Return the worker and the rank that a channel's name belongs to."""
    worker, _, rank = sender.removesuffix(HEARTBEAT_SUFFIX).partition("@")
    return worker, int(rank) if rank.isdecimal() else 0


def start_timeout_s(timeout_s: float) -> float:
    """Return the timeout of a starting worker. Loading a library can block all its threads."""
    return max(timeout_s, 60)


# To a worker.


@dataclass(frozen=True)
class Submit:
    """A Submit carries requests that arrived together, and so should share a batch."""

    requests: list[Request]


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class AddPeer:
    """An AddPeer is sent once, before the first request that imports from `peer`."""

    peer: str
    peer_info: PeerInfo


@dataclass(frozen=True)
class PeerDown:
    """A peer has failed. The worker answers with a `Heartbeat` to show that it is still alive."""

    peer: str


@dataclass(frozen=True)
class GetSteps:
    """A worker sends an `Answer` to this, with its recent steps."""


@dataclass(frozen=True)
class ResetPrefixCache:
    """A worker sends an `Answer` to this, once its cache is empty."""


# From a worker.


@dataclass(frozen=True)
class StartupStep:
    text: str
    share: float | None = None  # of the compiling that is done


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class WorkerInfo:
    """A worker sends this once it is warm. It is accepted only if `signature` matches the rest."""

    signature: dict[str, str]
    peer_info: PeerInfo
    settings: dict[str, Any]  # the engine's settings, with every automatic value filled in
    pages: int
    max_model_len: int
    limits: LoopLimits
    vocab: int
    costs: Costs
    gap_target: float | None = None
    caches_prefixes: bool = True


@dataclass(frozen=True)
class CacheEvents:
    """A worker reports which prefixes have entered its cache (True) or have left it (False)."""

    prefixes: dict[bytes, bool]


@dataclass(frozen=True)
class Outputs:
    outputs: list[Output]


@dataclass(frozen=True)
class Answer:
    steps: tuple[StepRecord, ...] = ()


@dataclass(frozen=True)
class FatalError:
    """The worker cannot start or cannot go on, and asks to be ended."""

    reason: str


CODEC = Codec(
    9,
    *(Submit, Abort, AddPeer, PeerDown, GetSteps, ResetPrefixCache),
    *(StartupStep, Heartbeat, WorkerInfo, FatalError),
    *(EngineStats, CacheEvents, Outputs, Answer),
)
