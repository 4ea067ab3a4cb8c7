"""A router's copy of the supervisor's list of workers, and its channel to them."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from router import messages, supervision
from router.fleet.handle import WorkerHandle
from router.fleet.index import WorkerIndex
from router.messages import WorkerInfo
from router.supervision import ClusterUpdate, LoadUpdate, Role, Serving, WorkerState, WorkerStatus
from stage.api import Output
from transport.channel import AsyncChannel
from transport.codec import Unreadable
from transport.keys import CurveKeys
from transport.rpc import RpcRequest

_ANSWER_TIMEOUT_S = 10
_SUBSCRIBE_TIMEOUT_S = 1  # a stuck worker must not keep a new router from serving
_GATHER_S = 0.01  # changes of load are gathered for this long, and then sent together


class Fleet:
    # The dispatcher sets these.
    on_outputs: Callable[[list[Output]], None]
    on_started: Callable[[WorkerHandle, list[str]], None]  # with the log ids
    on_wanted: Callable[[WorkerHandle, messages.WantPixels], None]
    on_serving: Callable[[Serving], None]  # with what was served before
    on_change: Callable[[], None]  # a worker has changed, or is confirmed alive
    on_leaving: Callable[[WorkerHandle], None]  # it drains, or has a new role
    on_failure: Callable[[WorkerHandle, str], None]  # with the reason

    def __init__(
        self, name: str, keys: CurveKeys | None, tell: Callable[[object], None], is_shared: bool
    ) -> None:
        """`tell` sends a message to the supervisor. `is_shared` says that other routers exist."""
        self.name, self.is_shared = name, is_shared
        self.workers: dict[str, WorkerHandle] = {}
        self.worker_info: WorkerInfo | None = None  # the one with the smallest `max_model_len`
        self.description: dict[str, Any] = {}
        self.num_failures, self.serving = 0, Serving()
        self.cache_epoch = 0  # the highest that a reset has set, through any router
        self.is_in_service = False
        self.ready, self.silent = WorkerIndex(), WorkerIndex()
        self._indexes = {WorkerState.READY: self.ready, WorkerState.SILENT: self.silent}
        self._tell, self._unpublished = tell, set[WorkerHandle]()
        self._subscribing: set[asyncio.Future[Any]] = set()
        self._channel = AsyncChannel(name, messages.CODEC, self._handle, keys)
        self._broken_links = self._channel.never_reconnect()

    @property
    def candidates(self) -> WorkerIndex:
        """The workers that may be given requests."""
        return self.ready or self.silent

    @property
    def is_loading(self) -> bool:
        """Whether a worker is making progress with its start."""
        return any(w.is_loading and w.state is WorkerState.STARTING for w in self.workers.values())

    def apply(self, update: ClusterUpdate) -> None:
        """Take over all of the cluster's state, and only then move requests."""
        self.worker_info, self.is_in_service = update.worker_info, update.is_in_service
        self.num_failures, self.description = update.num_failures, update.description
        before = {worker: (worker.role, worker.state) for worker in self.workers.values()}
        listed = {status.id: self._update(status, update.infos) for status in update.workers}
        lost = {listed[status.id]: status.failure for status in update.workers if status.failure}
        lost |= {worker: "it was removed" for worker in before if worker.id not in listed}
        self.workers = listed
        served, self.serving = self.serving, update.serving
        if served != self.serving:
            self.on_serving(served)
        self._lose(lost)
        # Workers that swap roles could each be full of exports that wait for the other's pages.
        for worker, (role, state) in before.items():
            began_draining = worker.state is WorkerState.DRAINING and worker.state is not state
            if began_draining or worker.role is not role:
                self.on_leaving(worker)
        self.on_change()

    def apply_load(self, update: LoadUpdate) -> None:
        for name, stats in update.stats.items():
            if worker := self.workers.get(name):
                worker.stats = stats
        self.candidates.count_reports(len(update.stats))
        for name, load in update.others.items():
            if worker := self.workers.get(name):
                worker.load.others = load
                self._reindex(worker)

    def check_links(self) -> None:
        """Give up each worker whose connection has broken, since messages may have been lost."""
        for name in self._broken_links():
            self._report(name, f"its connection to {self.name} was refused or broke")

    def send(self, worker: WorkerHandle, message: object) -> None:
        if worker.is_connected:
            self._channel.send(worker.id, message)

    def add_peer(self, source: WorkerHandle, importer: WorkerHandle) -> None:
        assert source.info is not None
        if source.id not in importer.peers:
            importer.peers.add(source.id)
            self.send(importer, messages.AddPeer(source.id, source.info.peer_info))

    def record_use(self, worker: WorkerHandle, *, has_served: bool) -> None:
        """Tell the supervisor, once, that a worker has had a request or has served a token."""
        if worker.has_served is None or has_served > worker.has_served:
            worker.has_served = has_served
            self._tell(supervision.WorkerUsed(worker.id, has_served))

    def record_load(self, worker: WorkerHandle, prefixes: Sequence[bytes] = ()) -> None:
        """Note that this router's load on a worker has changed, and with it these prefixes."""
        self._reindex(worker, prefixes)
        if self.is_shared:
            if not self._unpublished:
                asyncio.get_running_loop().call_later(_GATHER_S, self._publish)
            self._unpublished.add(worker)

    async def ask(self, request: RpcRequest) -> dict[str, messages.Answer | None]:
        """Return the answer of each worker in use, or None if that does not come in time."""
        answers = {
            worker.id: worker.calls.call(partial(self.send, worker), request, _ANSWER_TIMEOUT_S)
            for worker in (*self.ready, *self.silent)
        }
        return {name: await answer for name, answer in answers.items()}

    async def wait_for_caches(self) -> None:
        """Wait until each worker has reported its cache and that cache's epoch, or is late."""
        if self._subscribing:
            await asyncio.wait(self._subscribing)

    def close(self) -> None:
        self._channel.close()

    def _update(self, status: WorkerStatus, infos: dict[str, WorkerInfo]) -> WorkerHandle:
        worker = self.workers.get(status.id) or WorkerHandle(status.id, status.role)
        worker.pids, worker.host, worker.lends_cores = status.pids, status.host, status.lends_cores
        worker.info, worker.is_loading = infos.get(worker.id, worker.info), status.is_loading
        if not (worker.failure or status.failure):
            if worker.info and not worker.is_connected:
                self._channel.connect(worker.id, worker.info.address)
                send = partial(self._channel.send, worker.id)
                subscribed = worker.calls.call(send, messages.Subscribe(), _SUBSCRIBE_TIMEOUT_S)
                self._subscribing.add(subscribed)
                subscribed.add_done_callback(self._subscribing.remove)
                self.cache_epoch = max(self.cache_epoch, worker.info.cache_epoch)
            self._move(worker, status.role, status.state)
        return worker

    def _move(self, worker: WorkerHandle, role: Role, state: WorkerState) -> None:
        if (worker.role, worker.state) != (role, state):
            if worker.state in self._indexes:
                self._indexes[worker.state].remove(worker)
            worker.role, worker.state = role, state
            if state in self._indexes:
                self._indexes[state].add(worker)

    def _lose(self, reasons: dict[WorkerHandle, str]) -> None:
        if not (lost := [worker for worker in reasons if not worker.failure]):
            return
        for worker in lost:
            self._move(worker, worker.role, WorkerState.DOWN)
            self._channel.disconnect(worker.id)
            worker.failure = reasons[worker]
            worker.load.cached.clear()
            worker.offloaded.clear()
            worker.calls.finish_all(messages.Answer())  # its steps and its cache are gone with it
        for other in self.workers.values():
            other.is_unconfirmed = other.is_connected
            self.send(other, messages.Ping())
            for worker in lost:
                other.peers.discard(worker.id)
                other.avoided_until.pop(worker.id, None)
        for worker in lost:
            self.on_failure(worker, worker.failure)

    def _handle(self, name: str, message: object) -> None:
        worker = self.workers.get(name)
        if worker is None or worker.failure:
            return  # a worker that was marked down may still be sending
        match message:
            case messages.StepReport():
                self.cache_epoch = max(self.cache_epoch, message.epoch)
                if message.cache_events:
                    worker.load.apply_cache_events(message.cache_events)
                    self._reindex(worker, message.cache_events)
                if events := message.host_events:
                    worker.offloaded.difference_update(events)
                    worker.offloaded.update(filter(events.get, events))
                self.on_outputs(message.outputs)
            case messages.Started(log_ids):
                self.on_started(worker, log_ids)
            case messages.WantPixels():
                self.on_wanted(worker, message)
            case messages.Answer():
                worker.calls.finish(message.call_id, message)
            case messages.Ping():
                worker.is_unconfirmed = False
                self.on_change()
            case Unreadable(reason):
                self._report(name, f"it sent {reason}; install the same pdloop for every worker")

    def _report(self, name: str, reason: str) -> None:
        self._tell(supervision.WorkerUnreachable(name, reason))
        self._lose({self.workers[name]: reason})

    def _reindex(self, worker: WorkerHandle, prefixes: Iterable[bytes] = ()) -> None:
        if worker.state in self._indexes:
            self._indexes[worker.state].update(worker, prefixes)

    def _publish(self) -> None:
        now, workers, self._unpublished = time.monotonic(), self._unpublished, set()
        self._tell(supervision.LoadReport({worker.id: worker.load.own(now) for worker in workers}))
