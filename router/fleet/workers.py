"""The workers as the router knows them, and its channel to them."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import product
from typing import Protocol

from router import messages
from router.fleet.load import WorkerLoad
from router.messages import HEARTBEAT_INTERVAL_S, WorkerInfo
from stage.api import EngineStats, Output, SetupError
from transport.channel import AsyncChannel
from transport.codec import Unreadable
from transport.keys import CurveKeys

log = logging.getLogger(__name__)

_ANSWER_TIMEOUT_S = 10


class Progress(Protocol):
    def __call__(self, text: str, share: float | None = None, /) -> None:
        """Show a step of the start. `share` is how much of the compiling is done."""


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"


class WorkerState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"  # the worker gets no new requests, and will be removed
    DOWN = "down"


@dataclass(eq=False)
class WorkerHandle:
    id: str
    role: Role
    pids: Sequence[int] = ()  # of its ranks, once they have processes
    host: str | None = None
    lends_cores: bool = False  # whether a decode worker may use its cores while it is idle
    state: WorkerState = WorkerState.STARTING
    info: WorkerInfo | None = None
    ready_at: float | None = None
    silent_s: dict[int, float] = field(default_factory=dict)  # by rank
    is_unconfirmed: bool = False  # it has sent no heartbeat since another worker failed
    has_had_requests: bool = False
    has_served: bool = False  # a request on it has produced a token
    failure: str = ""  # why it is down
    stats: EngineStats = field(default_factory=EngineStats)  # its steps report
    peers: set[str] = field(default_factory=set)  # the workers named to it in an `AddPeer`
    avoided_until: dict[str, float] = field(default_factory=dict)  # by peer whose link has failed
    load: WorkerLoad = field(default_factory=WorkerLoad)
    awaited: deque[asyncio.Future[messages.Answer]] = field(default_factory=deque)  # oldest first

    @property
    def pages(self) -> int:
        return self.info.pages if self.info else 0


def on_rank(rank: int, reason: str) -> str:
    return f"on rank {rank}, {reason}" if rank else reason


class Fleet:
    """A fleet tracks all workers. The supervisor announces each with `add` and `mark_down`."""

    def __init__(
        self,
        address: str,
        keys: CurveKeys | None,
        timeout_s: float,
        progress: Progress,
    ) -> None:
        self.workers: dict[str, WorkerHandle] = {}
        self.worker_info: WorkerInfo | None = None  # the one with the smallest `max_model_len`
        self.on_output: list[Callable[[Output], None]] = []
        self.on_ready: list[Callable[[], None]] = []  # a worker is registered or confirmed alive
        self.on_failure: list[Callable[[WorkerHandle, str], None]] = []  # with the reason
        self.num_failures = 0
        self.is_in_service = False  # true from the end of start-up until `close`
        # This resolves when every worker is warm, or raises SetupError if one fails before that.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._progress = progress
        self._channel = AsyncChannel(messages.ROUTER, messages.CODEC, self._handle, keys)
        self.address = self._channel.bind(address)
        self._watchdog = asyncio.create_task(self._watch_heartbeats(timeout_s))

    @property
    def ready(self) -> list[WorkerHandle]:
        """Return the workers that may be given requests."""
        return list(self._ready())

    @property
    def has_ready(self) -> bool:
        return any(self._ready())

    def add(self, name: str, role: Role) -> WorkerHandle:
        self.workers[name] = WorkerHandle(name, role)
        return self.workers[name]

    def remove(self, name: str) -> None:
        """Forget a worker that is down."""
        del self.workers[name]

    def send(self, worker: WorkerHandle, message: object) -> None:
        if worker.state in (WorkerState.READY, WorkerState.DRAINING):
            self._channel.send(worker.id, message)

    def restore_address(self) -> None:
        self._channel.restore_address()

    def add_peer(self, source: WorkerHandle, importer: WorkerHandle) -> None:
        assert source.info is not None
        if source.id not in importer.peers:
            importer.peers.add(source.id)
            self.send(importer, messages.AddPeer(source.id, source.info.peer_info))

    async def ask(self, question: object) -> dict[str, messages.Answer | None]:
        """Return the answer of each ready worker, or None if that does not come in time."""
        answers = {}
        for worker in self.ready:
            answers[worker.id] = answer = asyncio.get_running_loop().create_future()
            worker.awaited.append(answer)
            self.send(worker, question)
        if answers:
            await asyncio.wait(answers.values(), timeout=_ANSWER_TIMEOUT_S)
        return {name: each.result() if each.done() else None for name, each in answers.items()}

    def mark_down(self, name: str, reason: str, *, is_planned: bool = False) -> None:
        worker = self.workers[name]
        if worker.state is WorkerState.DOWN:
            return
        worker.state, worker.failure = WorkerState.DOWN, reason
        stats = worker.stats
        worker.stats = replace(stats, requests=0, pages_used=0, leases=0, quarantined_pages=0)
        worker.load.cached.clear()
        while worker.awaited:  # its steps and its cache are gone with it
            worker.awaited.popleft().set_result(messages.Answer())
        self.num_failures += not is_planned
        if not self.started.done():
            self.started.set_exception(SetupError(f"{name} could not start: {reason}"))
        elif self.is_in_service and not is_planned:
            log.error("%s is down: %s", name, reason)
        for other in self.workers.values():
            self.send(other, messages.PeerDown(name))
            other.is_unconfirmed = True
            other.peers.discard(name)
            other.avoided_until.pop(name, None)
        for notify in self.on_failure:
            notify(worker, reason)

    def close(self) -> None:
        self.is_in_service = False
        self._watchdog.cancel()
        self.started.cancel()
        for name in self.workers:
            self.mark_down(name, "the cluster is stopping")
        self._channel.close()

    def _ready(self) -> Iterator[WorkerHandle]:
        workers, ready = self.workers.values() if self.is_in_service else (), WorkerState.READY
        return (worker for worker in workers if worker.state is ready)

    async def _watch_heartbeats(self, timeout_s: float) -> None:
        """Mark silent workers down. Silence is counted in ticks, so a router pause is harmless."""
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            for worker in self.workers.values():
                limit = timeout_s if worker.info else messages.start_timeout_s(timeout_s)
                for rank in range(len(worker.pids)):
                    worker.silent_s[rank] = worker.silent_s.get(rank, 0) + HEARTBEAT_INTERVAL_S
                    if worker.silent_s[rank] > limit:
                        problem = f"it has been frozen or out of reach for {limit:g} s"
                        self.mark_down(worker.id, on_rank(rank, problem))

    def _handle(self, sender: str, message: object) -> None:
        name, rank = messages.parse_sender(sender)
        worker = self.workers.get(name)
        if worker is None or worker.state is WorkerState.DOWN:
            return  # a worker that was marked down may still be sending
        worker.silent_s[rank] = 0
        match message:
            case messages.Outputs(outputs):
                for output, notify in product(outputs, self.on_output):
                    notify(output)
            case EngineStats():
                worker.stats = message
            case messages.CacheEvents(prefixes):
                worker.load.apply_cache_events(prefixes)
            case messages.Answer():
                worker.awaited.popleft().set_result(message)
            case messages.StartupStep(text, share) if not self.is_in_service:
                self._progress(f"{name}: {text}", share)
            case messages.Heartbeat() if worker.is_unconfirmed and not rank:
                self._confirm(worker)
            case WorkerInfo():
                self._register(worker, message)
            case messages.FatalError(reason):
                self.mark_down(name, on_rank(rank, reason))
            case Unreadable(reason):
                self.mark_down(name, f"it sent {reason}; install the same pdloop for every worker")

    def _register(self, worker: WorkerHandle, info: WorkerInfo) -> None:
        first = self.worker_info or info
        for key, expected in first.signature.items():
            if (found := info.signature.get(key)) != expected:
                difference = f"its {key} is {found}, but the other workers' is {expected}"
                self.mark_down(worker.id, f"{difference}; give all the same model and settings")
                return
        worker.state, worker.info = WorkerState.READY, info
        self.worker_info = min(first, info, key=lambda info: info.max_model_len)
        worker.ready_at = time.monotonic()
        if self.is_in_service:
            log.warning("%s is ready", worker.id)
        elif all(other.state is WorkerState.READY for other in self.workers.values()):
            self.is_in_service = True
            self.started.set_result(None)
        self._confirm(worker)

    def _confirm(self, worker: WorkerHandle) -> None:
        worker.is_unconfirmed = False
        for notify in self.on_ready:
            notify()
