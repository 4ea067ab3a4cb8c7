"""The messages between the supervisor and a worker."""

from msgspec import Struct

from pd.worker.spec import WeightsSource
from router.messages import WorkerInfo
from router.supervision import FatalError, Heartbeat
from stage.api import EngineStats
from stage.loading.adapter_files import AdapterFiles
from transport.codec import Codec
from transport.rpc import RpcReply, RpcRequest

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


class CheckWeights(RpcRequest):
    source: WeightsSource


class StoreWeights(RpcRequest):
    source: WeightsSource | None  # None for the files with which the cluster has started


class AddAdapter(RpcRequest):
    files: AdapterFiles


class RemoveAdapter(Struct):
    id: int


# From a worker, which also sends `Heartbeat`, `FatalError`, `EngineStats` and its `WorkerInfo`.


class StartupStep(Struct):
    text: str
    share: float | None = None  # of the compiling that is done


class Outcome(RpcReply):
    """This answers each of the supervisor's calls."""

    error: str = ""
    fingerprint: int = 0  # of the weights that were checked or stored


CODEC = Codec(
    14,
    *(PeerDown, RouterDown, CheckWeights, StoreWeights, AddAdapter, RemoveAdapter),
    *(StartupStep, Outcome, Heartbeat, FatalError, WorkerInfo, EngineStats),
)
