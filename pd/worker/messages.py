"""The messages between the supervisor and a worker."""

from msgspec import Struct

from router.messages import WorkerInfo
from router.supervision import FatalError, Heartbeat
from stage.api import EngineStats
from transport.codec import Codec

SUPERVISOR = "supervisor"  # its name on the channel
HEARTBEAT_SUFFIX = " heartbeat"  # appended to a worker's id to name its heartbeat channel
HEARTBEAT_INTERVAL_S = 0.5


def parse_sender(sender: str) -> tuple[str, int]:
    """Return the worker and the rank that a channel's name belongs to."""
    worker, _, rank = sender.removesuffix(HEARTBEAT_SUFFIX).partition("@")
    return worker, int(rank) if rank.isdecimal() else 0


def on_rank(rank: int, reason: str) -> str:
    return f"on rank {rank}, {reason}" if rank else reason


def start_timeout_s(timeout_s: float) -> float:
    """Return the timeout of a starting process. Loading a library can block all its threads."""
    return max(timeout_s, 60)


# To a worker.


class PeerDown(Struct):
    peer: str


class RouterDown(Struct):
    """A router has ended, so its attempts are to be aborted."""

    router: str


# From a worker, which also sends `Heartbeat`, `FatalError`, `EngineStats` and its `WorkerInfo`.


class StartupStep(Struct):
    text: str
    share: float | None = None  # of the compiling that is done


CODEC = Codec(13, PeerDown, RouterDown, StartupStep, Heartbeat, FatalError, WorkerInfo, EngineStats)
