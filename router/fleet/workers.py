"""The workers as the router knows them, and its channel to them."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import product

from router.fleet.load import Ledger
from router.messages import (
    BEAT_EVERY_S,
    CODEC,
    PULSE,
    ROUTER,
    AskForSteps,
    Beat,
    CacheNews,
    Join,
    Load,
    Meet,
    Outputs,
    PeerDown,
    Progress,
    Status,
    Steps,
    Totals,
    Unfit,
    start_timeout_s,
)
from stage.api import Costs, Output, SetupError, Step
from transport.channel import AsyncChannel
from transport.codec import Unreadable
from transport.keys import Keys

log = logging.getLogger(__name__)

_STEPS_TIMEOUT_S = 10


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"  # it gets no new request, and will be removed
    DOWN = "down"


@dataclass(eq=False)
class Worker:
    id: str
    role: Role
    pid: int | None = None  # once it has a process
    host: str | None = None
    lends: bool = False  # its cores to a decode worker, whenever it is idle
    state: State = State.STARTING
    joined: Join | None = None
    joined_at: float | None = None
    silent_s: float = 0.0
    is_in_doubt: bool = False  # it has not spoken since another worker was lost
    has_had_requests: bool = False
    has_served: bool = False  # one of them has made a token
    failure: str = ""  # why it is down
    load: Load = field(default_factory=Load)  # by its own last report
    totals: Totals = field(default_factory=Totals)
    costs: Costs = field(init=False)  # from when it joins
    peers: set[str] = field(default_factory=set)  # those whose contact it has been sent
    avoided: dict[str, float] = field(default_factory=dict)  # those whose link failed: until when
    ledger: Ledger = field(default_factory=Ledger)
    steps: asyncio.Future[list[Step]] | None = None  # those last asked for

    @property
    def pages(self) -> int:
        return self.joined.pages if self.joined else 0


class Fleet:
    """Whoever starts the workers announces each with `expect`, and each one's end with `lose`."""

    def __init__(
        self, address: str, keys: Keys | None, timeout_s: float, progress: Callable[[str], None]
    ) -> None:
        self.workers: dict[str, Worker] = {}
        self.tightest: Join | None = None  # of the worker that takes the shortest requests
        self.on_output: list[Callable[[Output], None]] = []
        self.on_ready: list[Callable[[], None]] = []  # one has joined, or is out of doubt
        self.on_loss: list[Callable[[Worker, str], None]] = []  # with the reason
        self.losses = 0
        self.is_in_service = False  # from when it has started until it is closed
        # Done when every worker is warm, or with a SetupError when one is lost before that.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._progress = progress
        self._channel = AsyncChannel(ROUTER, CODEC, self._handle, keys)
        self.address = self._channel.bind(address)
        self._watchdog = asyncio.create_task(self._watch(timeout_s))

    @property
    def ready(self) -> list[Worker]:
        """The workers that may be given requests."""
        return list(self._ready())

    @property
    def has_ready(self) -> bool:
        return any(self._ready())

    def expect(self, name: str, role: Role) -> Worker:
        self.workers[name] = Worker(name, role)
        return self.workers[name]

    def forget(self, name: str) -> None:
        """One that is down."""
        del self.workers[name]

    def send(self, worker: Worker, message: object) -> None:
        if worker.state in (State.READY, State.DRAINING):
            self._channel.send(worker.id, message)

    def introduce(self, source: Worker, importer: Worker) -> None:
        assert source.joined is not None
        if source.id not in importer.peers:
            importer.peers.add(source.id)
            self.send(importer, Meet(source.id, source.joined.contact))

    async def recent_steps(self) -> dict[str, list[Step]]:
        """Of each worker that answers in time."""
        answers = {}
        for worker in self.ready:
            if worker.steps is None or worker.steps.done():
                worker.steps = asyncio.get_running_loop().create_future()
                self.send(worker, AskForSteps())
            answers[worker.id] = worker.steps
        if answers:
            await asyncio.wait(answers.values(), timeout=_STEPS_TIMEOUT_S)
        return {name: answer.result() for name, answer in answers.items() if answer.done()}

    def lose(self, name: str, reason: str, *, is_planned: bool = False) -> None:
        worker = self.workers[name]
        if worker.state is State.DOWN:
            return
        worker.state, worker.load, worker.failure = State.DOWN, Load(), reason
        worker.ledger.cached.clear()
        self.losses += not is_planned
        if not self.started.done():
            self.started.set_exception(SetupError(f"{name} could not start: {reason}"))
        elif self.is_in_service and not is_planned:
            log.error("%s is down: %s", name, reason)
        for other in self.workers.values():
            self.send(other, PeerDown(name))
            other.is_in_doubt = True
            other.peers.discard(name)
            other.avoided.pop(name, None)
        for notify in self.on_loss:
            notify(worker, reason)

    def close(self) -> None:
        self.is_in_service = False
        self._watchdog.cancel()
        self.started.cancel()
        for name in self.workers:
            self.lose(name, "the cluster is stopping")
        self._channel.close()

    def _ready(self) -> Iterator[Worker]:
        workers, ready = self.workers.values() if self.is_in_service else (), State.READY
        return (worker for worker in workers if worker.state is ready)

    async def _watch(self, timeout_s: float) -> None:
        """Silence is counted in our own turns, so a pause of the router condemns nobody."""
        while True:
            await asyncio.sleep(BEAT_EVERY_S)
            for worker in self.workers.values():
                worker.silent_s += 0 if worker.pid is None else BEAT_EVERY_S
                limit = timeout_s if worker.joined else start_timeout_s(timeout_s)
                if worker.silent_s > limit:
                    self.lose(worker.id, f"it has been frozen or out of reach for {limit:g} s")

    def _handle(self, sender: str, message: object) -> None:
        worker = self.workers.get(name := sender.removesuffix(PULSE))
        if worker is None or worker.state is State.DOWN:
            return  # a worker that was given up on can do no harm
        worker.silent_s = 0
        match message:
            case Outputs(outputs):
                for output, notify in product(outputs, self.on_output):
                    notify(output)
            case Status(load, totals, costs):
                worker.load, worker.totals, worker.costs = load, totals, costs
            case CacheNews(prefixes):
                worker.ledger.learn(prefixes)
            case Steps(latest) if worker.steps:
                worker.steps.set_result(latest)
            case Progress(text) if not self.is_in_service:
                self._progress(f"{name}: {text}")
            case Beat() if worker.is_in_doubt:
                self._vouch_for(worker)
            case Join():
                self._join(worker, message)
            case Unfit(reason):
                self.lose(name, reason)
            case Unreadable(reason):
                self.lose(name, f"it sent {reason}; install the same pdloop for every worker")

    def _join(self, worker: Worker, join: Join) -> None:
        first = self.tightest or join
        for key, expected in first.signature.items():
            if (found := join.signature.get(key)) != expected:
                difference = f"its {key} is {found}, but the other workers' is {expected}"
                self.lose(worker.id, f"{difference}; give all the same model and settings")
                return
        worker.state, worker.joined, worker.costs = State.READY, join, join.costs
        self.tightest = min(first, join, key=lambda joined: joined.max_model_len)
        worker.joined_at = time.monotonic()
        if self.is_in_service:
            log.warning("%s is ready", worker.id)
        elif all(other.state is State.READY for other in self.workers.values()):
            self.is_in_service = True
            self.started.set_result(None)
        self._vouch_for(worker)

    def _vouch_for(self, worker: Worker) -> None:
        worker.is_in_doubt = False
        for notify in self.on_ready:
            notify()
