"""The messages between a router and the supervisor, which alone decides who is in the cluster.

A router stops when the supervisor closes their link.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from operator import add
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from router.messages import WorkerInfo
from router.seconds import Seconds
from stage.api import EngineStats
from transport.codec import Codec
from transport.keys import CurveKeys
from transport.rpc import RpcReply, RpcRequest

MAX_PERIOD_S = 900  # that the cluster can explain
Shortage = Literal["prefill", "decode", "memory", "link", "router"]
Totals = dict[str, list[float]]  # for each counter or histogram, its cells


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"


class WorkerState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    SILENT = "silent"  # it has missed some heartbeats, and is used only if no other is ready
    DRAINING = "draining"  # it gets no new requests, and will be removed
    DOWN = "down"


@dataclass(eq=False)
class WorkerStatus:
    id: str
    role: Role
    state: WorkerState = WorkerState.STARTING
    pids: Sequence[int] = ()  # of its ranks, once they have processes
    host: str | None = None
    lends_cores: bool = False  # whether a decode worker may use its cores while it is idle
    failure: str = ""  # why it is down
    is_loading: bool = False  # it is starting, has been heard from, and is not silent


class PauseMode(StrEnum):
    """What a pause does with the requests that have begun. All others wait."""

    WAIT = "wait"  # they run to their end
    ABORT = "abort"
    KEEP = "keep"  # they stop, and go on after it, with whatever weights there are then


class Serving(Struct, frozen=True):
    """This says what the cluster serves now."""

    weights: int = 0  # their fingerprint
    weight_version: str = "default"
    adapters: dict[str, int] = {}  # each one's hash, by its name
    pause: PauseMode | None = None
    is_paused: bool = False  # by the admin, and not only for an update


@dataclass
class Loss:
    """A worker or a router that has failed."""

    id: str
    at: float  # by the monotonic clock
    reason: str
    replacement: str | None = None


class LoadTotals(NamedTuple):
    """This is the work that some routers have placed on a worker, as `WorkerLoad` counts it."""

    streams: int = 0
    context: int = 0
    prompt_share: float = 0.0
    streaming: int = 0
    tokens_to_come: int = 0
    prompts: int = 0
    backlog_s: float = 0.0

    def plus(self, other: "LoadTotals") -> "LoadTotals":
        return LoadTotals._make(map(add, self, other))


def sum_totals(*parts: Totals) -> Totals:
    summed: Totals = {}
    for part in parts:
        for name, cells in part.items():
            summed[name] = list(map(add, summed[name], cells)) if name in summed else cells
    return summed


# To a router.


class Assignment(Struct):
    """This first message has what a router needs to load the tokenizer and to reach workers."""

    names: tuple[str, ...]  # of the base model
    folder: str
    may_lack_tokenizer: bool
    chat_template: str | None
    eos_token_ids: frozenset[int]
    generation_config: dict[str, Any]
    keys: CurveKeys | None
    default_adapter: str = ""  # for requests that name no model


class ClusterUpdate(Struct):
    """This describes the whole cluster. A router gets one once loaded, and after each change."""

    workers: list[WorkerStatus]
    infos: dict[str, WorkerInfo]  # only those that this router has not been sent yet
    worker_info: WorkerInfo | None  # the one with the smallest `max_model_len`
    is_in_service: bool
    num_failures: int
    is_draining: bool = False
    description: dict[str, Any] = {}  # the settings and the routers
    serving: Serving = Serving()


class LoadUpdate(Struct):
    """This has the workers' statistics and the other routers' loads, where they have changed."""

    stats: dict[str, EngineStats]
    others: dict[str, LoadTotals]


class WaitUntilIdle(RpcRequest):
    """A router replies `Done` once it has answered all that it had accepted."""


class WaitUntilPaused(RpcRequest):
    """A router replies `Done` once none of its requests may run any more, or the pause is over."""


class WaitUntilUnused(RpcRequest):
    """A router replies `Done` once none of its requests has this adapter."""

    adapter: int


class Flush(RpcRequest):
    """A router replies `Done` at once. All that it had sent before has then arrived too."""


# From a router. A worker sends `FatalError` and `Heartbeat` too.


class TextLoaded(Struct):
    summary: str  # of the chat template, for the log


class FatalError(Struct):
    """A router or a worker cannot start or cannot go on, and asks to be ended."""

    reason: str
    is_planned: bool = False  # nothing has failed, but only a successor can do what was asked


class Heartbeat(Struct):
    """A router's heartbeat has its counts, which the supervisor keeps so that they outlast it."""

    totals: Totals = {}
    seconds: Seconds = {}


class LoadReport(Struct):
    workers: dict[str, LoadTotals]  # those that have changed


class WorkerUsed(Struct):
    """A worker is getting its first request from this router, or has served its first token."""

    worker: str
    has_served: bool


class WorkerUnreachable(Struct):
    worker: str
    reason: str


class Explain(RpcRequest):
    seconds: float


class Explanation(Struct):
    """This says what the cluster was short of in a recent period."""

    short: Shortage | None
    verdict: str
    advice: str
    seconds: float  # fewer than were asked for, if the cluster is younger
    requests: int  # that got their first token
    mean_seconds: dict[str, float]  # of each phase of a request
    waiting_for: dict[Shortage, float]  # the mean number of sequences


class Explained(RpcReply):
    explanation: Explanation


# Changes. The supervisor replies `Done` once one is made and all routers know of it.


class Scale(RpcRequest):
    counts: dict[Role, int]


class SetPause(RpcRequest):
    mode: PauseMode | None


class UpdateWeights(RpcRequest):
    path: str
    version: str | None
    mode: PauseMode


class LoadAdapter(RpcRequest):
    name: str
    path: str
    may_replace: bool


class UnloadAdapter(RpcRequest):
    name: str


Change = Scale | SetPause | UpdateWeights | LoadAdapter | UnloadAdapter


# Stored responses. A router sends the first four, and the others answer its queries.


class StoreResponse(Struct):
    tenant: str
    id: str
    json: bytes
    input: list[bytes]  # the whole history, so that it does not matter what has expired meanwhile
    output: dict[str, bytes]  # by each item's id


class FetchResponse(RpcRequest):
    tenant: str
    id: str


class DeleteResponse(RpcRequest):
    tenant: str
    id: str


class FetchItems(RpcRequest):
    """This asks for the history that ends with a response's output, and then for single items."""

    tenant: str
    previous_response_id: str | None
    item_ids: list[str]
    max_bytes: int


StoreQuery = FetchResponse | DeleteResponse | FetchItems


class Found(RpcReply):
    parts: list[bytes]  # each is JSON


class NotFound(RpcReply):
    id: str
    is_item: bool = False


class TooLarge(RpcReply):
    pass


# Either way.


class GetActivity(RpcRequest):
    """A router answers this call with its `Activity`, and the supervisor with that of all."""

    records: int = 0  # the most recent requests to list; with 0, no history is sent


class Activity(RpcReply):
    totals: Totals  # only from the supervisor; a router sends its own in a `Heartbeat` just before
    waiting: int
    running: int
    histories: list[bytes]  # each router's, in the form of `History.dump`
    seconds: Seconds = field(default_factory=dict)  # only from the supervisor, like the totals
    losses: Sequence[Loss] = ()  # only from the supervisor


class Done(RpcReply):
    error: str = ""
    is_callers_fault: bool = False


CODEC = Codec(
    3,
    *(
        Assignment,
        ClusterUpdate,
        LoadUpdate,
        WaitUntilIdle,
        WaitUntilPaused,
        WaitUntilUnused,
        Flush,
    ),
    *(TextLoaded, FatalError, Heartbeat, LoadReport, WorkerUsed, WorkerUnreachable),
    *(Scale, SetPause, UpdateWeights, LoadAdapter, UnloadAdapter),
    *(StoreResponse, FetchResponse, DeleteResponse, FetchItems, Found, NotFound, TooLarge),
    *(GetActivity, Activity, Explain, Explained, Done),
)
