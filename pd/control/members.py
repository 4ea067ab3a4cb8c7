"""The routers and workers as the supervisor knows them: who has joined, and who is alive."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Protocol

from msgspec import structs

from pd.launchers.base import Process
from pd.worker import messages
from pd.worker.messages import HEARTBEAT_INTERVAL_S, on_rank
from pd.worker.spec import WeightsSource
from router.messages import WorkerInfo
from router.settings import RouterSettings
from router.supervision import FatalError, Loss, Role, Serving, WorkerState, WorkerStatus
from stage.api import FINGERPRINT, EngineStats, SetupError
from transport.channel import AsyncChannel
from transport.codec import Unreadable
from transport.keys import CurveKeys
from transport.rpc import PendingCalls, RpcRequest

log = logging.getLogger(__name__)

_TICK_S = HEARTBEAT_INTERVAL_S / 2
_MAX_LOSSES = 8
_RECOVERY_S = 10  # a worker that stays ready this long has recovered, even if it got no request


class Progress(Protocol):
    def __call__(self, text: str, share: float | None = None, /) -> None:
        """Show a step of the start. `share` is how much of the compiling is done."""


@dataclass
class _Silence:
    """This counts how long a rank has sent nothing, and how long it has used no CPU either."""

    seconds: float = 0.0
    idle_s: float = 0.0
    cpu_s: float | None = None


@dataclass(eq=False, kw_only=True)
class Member:
    """A member is one router or one worker, from its start until it is replaced."""

    id: str = field(kw_only=False)
    process: Process | None = None
    pids: Sequence[int] = ()
    failure: str = ""
    loss: Loss | None = None  # if it has failed in service
    ready_at: float | None = None
    has_had_requests: bool = False
    has_served: bool = False  # a request on it has produced a token
    cpu_s: Callable[[int], float] = float  # of a rank; a constant where that cannot be read
    silences: dict[int, _Silence] = field(default_factory=dict)  # by rank

    @property
    def has_recovered(self) -> bool:
        if self.ready_at is None:
            return False
        return self.has_served or time.monotonic() - self.ready_at >= _RECOVERY_S

    def fail(self, reason: str) -> None:
        """Kill the member's process. Only the first reason is kept."""
        self.failure = self.failure or reason
        if self.process:
            self.process.kill()


@dataclass(eq=False)
class WorkerMember(Member, WorkerStatus):
    offer: WorkerInfo | None = None  # once it is warm
    info: WorkerInfo | None = None  # the same, once it has been admitted to serve
    weights: int = 0  # their fingerprint
    known_updates: int = 0  # that there had been when it was last told to load weights
    adapters: set[int] = field(default_factory=set)
    obstacle: str = ""  # why it is warm, but will not be admitted as things are
    calls: PendingCalls = field(default_factory=PendingCalls)
    has_spoken: bool = False
    stats: EngineStats = field(default_factory=EngineStats)

    @property
    def status(self) -> WorkerStatus:
        return WorkerStatus(**{f.name: getattr(self, f.name) for f in fields(WorkerStatus)})


class Members:
    def __init__(
        self, address: str, keys: CurveKeys | None, settings: RouterSettings, progress: Progress
    ) -> None:
        self.routers: set[Member] = set()  # those that are running
        self.workers: dict[str, WorkerMember] = {}
        self.worker_info: WorkerInfo | None = None  # the one with the smallest `max_model_len`
        self.serving = Serving()
        self.source: WeightsSource | None = None  # of the weights in force, after an update
        self.on_warm: Callable[[WorkerMember], object] = self.admit
        # The relay sets these.
        self.on_change: Callable[[], None] = lambda: None  # a worker's status has changed
        self.on_failure: Callable[[], None] = lambda: None
        self.on_stats: Callable[[WorkerMember], None] = lambda _: None
        self.num_failures = self.failed_starts = self.num_updates = 0
        self.losses: deque[Loss] = deque(maxlen=_MAX_LOSSES)  # for the status page, oldest first
        self.is_in_service = False  # true from the end of start-up until `close`
        # This resolves when every worker is warm, or raises SetupError if one fails before that.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.settings, self.progress = settings, progress
        self._channel = AsyncChannel(messages.SUPERVISOR, messages.CODEC, self._handle, keys)
        self.address = self._channel.bind(address)
        self._watchdog = asyncio.create_task(self._watch_heartbeats())

    def add(self, name: str, role: Role) -> WorkerMember:
        self.workers[name] = WorkerMember(name, role)
        self.on_change()
        return self.workers[name]

    def remove(self, name: str) -> None:
        """Forget a worker that is down."""
        del self.workers[name]
        self.on_change()

    @property
    def warm(self) -> list[WorkerMember]:
        return [w for w in self.workers.values() if w.offer and w.state is not WorkerState.DOWN]

    @property
    def admitted(self) -> list[WorkerMember]:
        return [worker for worker in self.warm if worker.info]

    def broadcast(self, message: object) -> None:
        for worker in self.warm:
            self._channel.send(worker.id, message)

    async def call(self, worker: WorkerMember, request: RpcRequest) -> messages.Outcome | None:
        """Return a warm worker's answer, or None if it is lost first."""
        if worker.state is WorkerState.DOWN:
            return None
        send = partial(self._channel.send, worker.id)
        outcome: messages.Outcome | None = await worker.calls.call(send, request, None)
        return outcome

    def admit(self, worker: WorkerMember) -> None:
        """Let a warm worker serve."""
        assert worker.offer is not None
        worker.info, worker.ready_at, worker.obstacle = worker.offer, time.monotonic(), ""
        infos = self.worker_info or worker.info, worker.info
        self.worker_info = min(infos, key=lambda info: info.max_model_len)
        self._set_state(worker, WorkerState.READY)
        if self.is_in_service:
            log.warning("%s is ready", worker.id)
        elif all(other.state is WorkerState.READY for other in self.workers.values()):
            self.is_in_service = True
            self.started.set_result(None)

    def restore_address(self) -> None:
        self._channel.restore_address()

    def mark_down(self, name: str, reason: str, *, is_planned: bool = False) -> None:
        worker = self.workers.get(name)
        if worker is None or worker.state is WorkerState.DOWN:
            return
        worker.state = WorkerState.DOWN
        worker.fail(reason)
        worker.calls.finish_all()
        idle = replace(worker.stats, requests=0, pages_used=0, leases=0, quarantined_pages=0)
        self._set_stats(worker, replace(idle, tiers={}, awaited_peers=(), adapters={}))
        self.num_failures += not is_planned
        self.failed_starts += not (is_planned or worker.offer)
        if not self.started.done():
            self.started.set_exception(SetupError(f"{name} could not start: {reason}"))
        elif self.is_in_service and not is_planned:
            self.record_loss(worker)
        self.broadcast(messages.PeerDown(name))
        self.on_failure()

    def record_loss(self, member: Member) -> None:
        log.error("%s is down: %s", member.id, member.failure)
        member.loss = Loss(member.id, time.monotonic(), member.failure)
        self.losses.append(member.loss)

    def close(self) -> None:
        self.is_in_service = False
        self._watchdog.cancel()
        self.started.cancel()
        for worker in self.workers.values():
            worker.state = WorkerState.DOWN
        self._channel.close()

    async def _watch_heartbeats(self) -> None:
        """Count silence in ticks, so that a pause of this process or of the host blames nobody."""
        while True:
            await asyncio.sleep(_TICK_S)
            for router in self.routers:
                self._tick(router, 0, router.fail)
            for worker in self.workers.values():
                ranks, give_up = range(len(worker.pids)), partial(self.mark_down, worker.id)
                is_silent = sum(self._tick(worker, rank, give_up) for rank in ranks) > 0
                if is_silent and worker.state is WorkerState.READY and self.is_in_service:
                    log.warning("%s is silent, so others will take its requests", worker.id)
                    self._set_state(worker, WorkerState.SILENT)
                elif not is_silent and worker.state is WorkerState.SILENT:
                    log.warning("%s is back", worker.id)
                    self._set_state(worker, WorkerState.READY)
                is_starting = worker.state is WorkerState.STARTING and worker.has_spoken
                if worker.is_loading != (is_starting and not is_silent):
                    worker.is_loading = not worker.is_loading
                    self.on_change()

    def _tick(self, member: Member, rank: int, give_up: Callable[[str], None]) -> bool:
        """Count a tick, and return whether a rank is silent. One that uses the CPU is only slow."""
        limit, patience = self.settings.worker_timeout_s, self.settings.worker_silence_s
        silence = member.silences.setdefault(rank, _Silence())
        silence.seconds += _TICK_S
        limit = limit if member.ready_at else messages.start_timeout_s(limit)
        if silence.seconds > limit:
            give_up(on_rank(rank, f"it has been frozen or out of reach for {limit:g} s"))
        if silence.seconds > patience / 2:
            before, silence.cpu_s = silence.cpu_s, member.cpu_s(rank)
            silence.idle_s = silence.idle_s + _TICK_S if silence.cpu_s == before else 0
        return silence.idle_s >= patience / 2

    def _handle(self, sender: str, message: object) -> None:
        name, rank = messages.parse_sender(sender)
        worker = self.workers.get(name)
        if worker is None or worker.state is WorkerState.DOWN:
            return  # a worker that was marked down may still be sending
        worker.silences.pop(rank, None)
        worker.has_spoken = True
        match message:
            case EngineStats():
                self._set_stats(worker, message)
            case messages.StartupStep(text, share) if not self.is_in_service:
                self.progress(f"{name}: {text}", share)
            case WorkerInfo():
                self._register(worker, message)
            case messages.Outcome():
                worker.calls.finish(message.call_id, message)
            case FatalError(reason, is_planned):
                if is_planned:
                    log.warning("%s must be replaced, since %s", name, reason)
                self.mark_down(name, on_rank(rank, reason), is_planned=is_planned)
            case Unreadable(reason):
                self.mark_down(name, f"it sent {reason}; install the same pdloop for every worker")

    def _register(self, worker: WorkerMember, info: WorkerInfo) -> None:
        """Once the cluster serves, other weights are no reason to refuse a worker."""
        first = self.worker_info or next((each.offer for each in self.warm), None) or info
        for key, expected in first.signature.items():
            found = info.signature.get(key)
            if found != expected and not (self.is_in_service and key == FINGERPRINT):
                difference = f"its {key} is {found}, but the other workers' is {expected}"
                self.mark_down(worker.id, f"{difference}; give all the same model and settings")
                return
        worker.offer, worker.weights = info, int(info.signature.get(FINGERPRINT, "0"), 16)
        if not self.is_in_service:
            self.serving = structs.replace(self.serving, weights=worker.weights)
        self.on_warm(worker)

    def _set_state(self, worker: WorkerMember, state: WorkerState) -> None:
        worker.state = state
        self.on_change()

    def _set_stats(self, worker: WorkerMember, stats: EngineStats) -> None:
        worker.stats = stats
        self.on_stats(worker)
