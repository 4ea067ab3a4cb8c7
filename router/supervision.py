"""The messages between a router and the supervisor, which alone decides who is in the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from operator import add
from typing import Any, NamedTuple

from router.messages import WorkerInfo
from router.seconds import Seconds
from stage.api import EngineStats
from transport.codec import Codec
from transport.keys import CurveKeys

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


@dataclass
class Loss:
    """A worker or a router that has failed."""

    id: str
    at: float  # by the monotonic clock
    reason: str
    replacement: str | None = None


class Booking(NamedTuple):
    """The work that one or more routers have placed on a worker, as `WorkerLoad` counts it."""

    streams: int = 0
    context: int = 0
    prompt_share: float = 0.0
    streaming: int = 0
    tokens_to_come: int = 0
    prompts: int = 0
    backlog_s: float = 0.0

    def plus(self, other: "Booking") -> "Booking":
        return Booking._make(map(add, self, other))


def sum_totals(*parts: Totals) -> Totals:
    summed: Totals = {}
    for part in parts:
        for name, cells in part.items():
            summed[name] = list(map(add, summed[name], cells)) if name in summed else cells
    return summed


# To a router.


@dataclass(frozen=True)
class Assignment:
    """What a router needs to load the model's text and to reach its workers. This comes first."""

    model: str
    folder: str
    may_lack_tokenizer: bool
    chat_template: str | None
    eos_token_ids: frozenset[int]
    generation_config: dict[str, Any]
    keys: CurveKeys | None


@dataclass(frozen=True)
class ClusterUpdate:
    """The whole cluster. A router gets one when it has loaded the model, and after each change."""

    workers: list[WorkerStatus]
    infos: dict[str, WorkerInfo]  # of the workers of which this router has not had one
    worker_info: WorkerInfo | None  # the one with the smallest `max_model_len`
    is_in_service: bool
    num_failures: int
    is_draining: bool = False
    description: dict[str, Any] = field(default_factory=dict)  # the settings and the routers


@dataclass(frozen=True)
class LoadUpdate:
    """What has changed, for each worker: its own statistics, and the other routers' bookings."""

    stats: dict[str, EngineStats]
    others: dict[str, Booking]


@dataclass(frozen=True)
class WaitUntilIdle:
    """A call that returns `Done` once the router has answered all that it had accepted."""


@dataclass(frozen=True)
class Flush:
    """A call that returns `Done` at once, and so after all that the router had sent before."""


@dataclass(frozen=True)
class Stop:
    pass


# From a router.


@dataclass(frozen=True)
class Loaded:
    summary: str  # of the chat template, for the log


@dataclass(frozen=True)
class CannotStart:
    reason: str


@dataclass(frozen=True)
class Beat:
    """A router's heartbeat. The supervisor keeps its counts, so that they outlast the router."""

    totals: Totals
    seconds: Seconds


@dataclass(frozen=True)
class Bookings:
    workers: dict[str, Booking]  # those that have changed


@dataclass(frozen=True)
class WorkerUsed:
    """A worker is getting its first request from this router, or has served its first token."""

    worker: str
    has_served: bool


@dataclass(frozen=True)
class WorkerUnreachable:
    worker: str
    reason: str


@dataclass(frozen=True)
class Scale:
    """A call that returns `Done` once the cluster has these counts of workers."""

    counts: dict[Role, int]


# Stored responses. A router sends the first four, and the others answer its queries.


@dataclass(frozen=True)
class StoreResponse:
    tenant: str
    id: str
    json: bytes
    input: list[bytes]  # the whole history, so that it does not matter what has expired meanwhile
    output: dict[str, bytes]  # by each item's id


@dataclass(frozen=True)
class FetchResponse:
    tenant: str
    id: str


@dataclass(frozen=True)
class DeleteResponse:
    tenant: str
    id: str


@dataclass(frozen=True)
class FetchItems:
    """A call for the history that ends with a response's output, and then for single items."""

    tenant: str
    previous_response_id: str | None
    item_ids: list[str]
    max_bytes: int


StoreQuery = FetchResponse | DeleteResponse | FetchItems


@dataclass(frozen=True)
class Found:
    parts: list[bytes]  # each is JSON


@dataclass(frozen=True)
class NotFound:
    id: str
    is_item: bool = False


@dataclass(frozen=True)
class TooLarge:
    pass


# Either way.


@dataclass(frozen=True)
class Survey:
    """A router answers this call with its `Activity`, and the supervisor with that of all."""

    records: int = 0  # the most recent requests to list; with 0, no history is sent


@dataclass(frozen=True)
class Activity:
    totals: Totals  # only from the supervisor; a router sends its own in a `Beat` just before
    waiting: int
    running: int
    histories: list[bytes]  # each router's, in the form of `History.dump`
    seconds: Seconds = field(default_factory=dict)  # only from the supervisor, like the totals
    losses: Sequence[Loss] = ()  # only from the supervisor


@dataclass(frozen=True)
class Done:
    error: str = ""
    is_callers_fault: bool = False


CODEC = Codec(
    1,
    *(Assignment, ClusterUpdate, LoadUpdate, WaitUntilIdle, Flush, Stop),
    *(Loaded, CannotStart, Beat, Bookings, WorkerUsed, WorkerUnreachable, Scale),
    *(StoreResponse, FetchResponse, DeleteResponse, FetchItems, Found, NotFound, TooLarge),
    *(Survey, Activity, Done),
)
