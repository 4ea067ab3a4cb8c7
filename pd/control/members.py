"""The workers as the supervisor knows them: who has joined, and who is still alive."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Protocol

from pd.control.losses import Losses
from pd.worker import messages
from pd.worker.messages import HEARTBEAT_INTERVAL_S, on_rank
from router.messages import WorkerInfo
from router.settings import RouterSettings
from router.supervision import Role, WorkerState, WorkerStatus
from stage.api import EngineStats, SetupError
from transport.channel import AsyncChannel
from transport.codec import Unreadable
from transport.keys import CurveKeys

log = logging.getLogger(__name__)

_TICK_S = HEARTBEAT_INTERVAL_S / 2


class Progress(Protocol):
    def __call__(self, text: str, share: float | None = None, /) -> None:
        """Show a step of the start. `share` is how much of the compiling is done."""


@dataclass
class _Silence:
    """How long a rank has sent nothing, and for how much of that it has used no CPU either."""

    seconds: float = 0.0
    idle_s: float = 0.0
    cpu_s: float | None = None


@dataclass(eq=False)
class Member(WorkerStatus):
    info: WorkerInfo | None = None
    ready_at: float | None = None
    has_spoken: bool = False
    has_had_requests: bool = False
    has_served: bool = False  # a request on it has produced a token
    stats: EngineStats = field(default_factory=EngineStats)
    cpu_s: Callable[[int], float] = float  # of a rank; a constant where that cannot be read
    silences: dict[int, _Silence] = field(default_factory=dict)  # by rank

    @property
    def status(self) -> WorkerStatus:
        return WorkerStatus(*(getattr(self, each.name) for each in fields(WorkerStatus)))


class Members:
    def __init__(
        self, address: str, keys: CurveKeys | None, settings: RouterSettings, progress: Progress
    ) -> None:
        self.workers: dict[str, Member] = {}
        self.worker_info: WorkerInfo | None = None  # the one with the smallest `max_model_len`
        self.on_change: list[Callable[[], None]] = []
        self.on_stats: list[Callable[[Member], None]] = []
        self.on_failure: list[Callable[[Member], None]] = []
        self.num_failures, self.losses = 0, Losses()
        self.is_in_service = False  # true from the end of start-up until `close`
        # This resolves when every worker is warm, or raises SetupError if one fails before that.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._settings, self._progress = settings, progress
        self._channel = AsyncChannel(messages.SUPERVISOR, messages.CODEC, self._handle, keys)
        self.address = self._channel.bind(address)
        self._watchdog = asyncio.create_task(self._watch_heartbeats())

    def add(self, name: str, role: Role) -> Member:
        self.workers[name] = Member(name, role)
        self.announce()
        return self.workers[name]

    def remove(self, name: str) -> None:
        """Forget a worker that is down."""
        del self.workers[name]
        self.announce()

    def announce(self) -> None:
        """Let the routers learn that a worker's status has changed."""
        for notify in self.on_change:
            notify()

    def broadcast(self, message: object) -> None:
        for worker in self.workers.values():
            if worker.info and worker.state is not WorkerState.DOWN:
                self._channel.send(worker.id, message)

    def restore_address(self) -> None:
        self._channel.restore_address()

    def mark_down(self, name: str, reason: str, *, is_planned: bool = False) -> None:
        worker = self.workers.get(name)
        if worker is None or worker.state is WorkerState.DOWN:
            return
        worker.state, worker.failure = WorkerState.DOWN, reason
        idle = replace(worker.stats, requests=0, pages_used=0, leases=0, quarantined_pages=0)
        self._set_stats(worker, idle)
        self.num_failures += not is_planned
        if not self.started.done():
            self.started.set_exception(SetupError(f"{name} could not start: {reason}"))
        elif self.is_in_service and not is_planned:
            log.error("%s is down: %s", name, reason)
            self.losses.add(name, reason)
        self.broadcast(messages.PeerDown(name))
        for notify in self.on_failure:
            notify(worker)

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
            for worker in self.workers.values():
                is_silent = sum(self._tick(worker, rank) for rank in range(len(worker.pids))) > 0
                if is_silent and worker.state is WorkerState.READY and self.is_in_service:
                    log.warning("%s is silent, so others will take its requests", worker.id)
                    self._set_state(worker, WorkerState.SILENT)
                elif not is_silent and worker.state is WorkerState.SILENT:
                    log.warning("%s is back", worker.id)
                    self._set_state(worker, WorkerState.READY)
                is_starting = worker.state is WorkerState.STARTING and worker.has_spoken
                if worker.is_loading != (is_starting and not is_silent):
                    worker.is_loading = not worker.is_loading
                    self.announce()

    def _tick(self, worker: Member, rank: int) -> bool:
        """Return whether a rank is silent. One that still uses the CPU is only slow, for now."""
        limit, patience = self._settings.worker_timeout_s, self._settings.worker_silence_s
        silence = worker.silences.setdefault(rank, _Silence())
        silence.seconds += _TICK_S
        if silence.seconds > (limit := limit if worker.info else messages.start_timeout_s(limit)):
            problem = f"it has been frozen or out of reach for {limit:g} s"
            self.mark_down(worker.id, on_rank(rank, problem))
        if silence.seconds > patience / 2:
            before, silence.cpu_s = silence.cpu_s, worker.cpu_s(rank)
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
                self._progress(f"{name}: {text}", share)
            case WorkerInfo():
                self._register(worker, message)
            case messages.FatalError(reason):
                self.mark_down(name, on_rank(rank, reason))
            case Unreadable(reason):
                self.mark_down(name, f"it sent {reason}; install the same pdloop for every worker")

    def _register(self, worker: Member, info: WorkerInfo) -> None:
        first = self.worker_info or info
        for key, expected in first.signature.items():
            if (found := info.signature.get(key)) != expected:
                difference = f"its {key} is {found}, but the other workers' is {expected}"
                self.mark_down(worker.id, f"{difference}; give all the same model and settings")
                return
        worker.info, worker.ready_at = info, time.monotonic()
        self.worker_info = min(first, info, key=lambda info: info.max_model_len)
        self._set_state(worker, WorkerState.READY)
        if self.is_in_service:
            log.warning("%s is ready", worker.id)
        elif all(other.state is WorkerState.READY for other in self.workers.values()):
            self.is_in_service = True
            self.started.set_result(None)

    def _set_state(self, worker: Member, state: WorkerState) -> None:
        worker.state = state
        self.announce()

    def _set_stats(self, worker: Member, stats: EngineStats) -> None:
        worker.stats = stats
        for notify in self.on_stats:
            notify(worker)
