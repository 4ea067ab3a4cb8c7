"""The messages between a router and a worker."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from stage.api import PAGE_TOKENS, Costs, LoopLimits, Output, Request, StepRecord, Vision
from transport.codec import Codec
from transport.memory import PeerInfo
from transport.rpc import RpcReply, RpcRequest


@dataclass(frozen=True)
class WorkerInfo:
    """A worker describes itself with this. It may join only if `signature` matches the others'."""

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
    address: str = ""  # to which routers connect
    short_context: int = 0  # the length past which LongRoPE changes its factors, if they can change
    max_import_pages: tuple[int, ...] = (2**31,)  # that any prompt needs in each paged group
    state_pages: int = 0  # of a recurrent state; if there is one, a hit needs a snapshot of it
    cache_epoch: int = 0  # with which it starts, since a disk keeps the epoch across restarts
    vision: Vision | None = None  # if it takes images

    def import_pages(self, tokens: int) -> float:
        paged = sum(min(tokens / PAGE_TOKENS, most) for most in self.max_import_pages)
        return paged + self.state_pages


def attempt_id(router: str, generation: str, number: int) -> str:
    return f"{router}/{generation}.{number}"


def router_of(attempt: str) -> str:
    return attempt.partition("/")[0]


# To a worker.


class Subscribe(RpcRequest):
    """A router sends this first. The worker reports its whole cache, and then sends an `Answer`."""


class Submit(Struct):
    """A Submit carries requests that arrived together, and so should share a batch."""

    requests: list[Request]


class Abort(Struct):
    request_id: str


class Pixels(Struct):
    """This answers `WantPixels`, unless the attempt has ended."""

    frame_hash: bytes
    rgb: bytes


class AddPeer(Struct):
    """A router sends this once, before its first request that imports or loads from `peer`."""

    peer: str
    peer_info: PeerInfo


class Ping(Struct):
    """A worker sends this back, to show that it is still alive."""


class GetSteps(RpcRequest):
    """A worker sends an `Answer` to this, with its recent steps."""


class ResetPrefixCache(RpcRequest):
    """A worker sends an `Answer` to this, once its cache is empty."""

    epoch: int  # the least that the cache's epoch becomes; older requests are then not cached


# From a worker.


class StepReport(Struct, array_like=True, gc=False):
    """A step report holds all that one step has for one router."""

    outputs: list[Output]
    # The prefixes and snapshots that have entered the worker's cache (True) or left it (False).
    cache_events: dict[bytes, bool] = {}
    epoch: int = 0  # of its prefix cache, from which a router learns of other routers' resets
    host_events: dict[bytes, bool] = {}  # as `cache_events`, for its host memory


class Started(Struct):
    """A worker sends this before the first batch after resumed attempts have left its queue."""

    log_ids: list[str]  # since a prefill worker knows an attempt only by its lease


class WantPixels(Struct, frozen=True):
    """A worker has to encode the frame of an attempt that has this index."""

    attempt: str
    index: int


class Answer(RpcReply):
    steps: tuple[StepRecord, ...] = ()


CODEC = Codec(
    17,
    *(Subscribe, Submit, Abort, Pixels, AddPeer, Ping, GetSteps, ResetPrefixCache),
    *(StepReport, Started, WantPixels, Answer),
)
