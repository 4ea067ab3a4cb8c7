"""A worker's rank 0 runs its engine, and links that to the supervisor, routers and peers."""

import gc
import math
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pd.handoff.connector import NixlConnector
from pd.handoff.group_reader import GroupReader
from pd.worker import messages as control
from pd.worker.changes import WeightChanges
from pd.worker.matcher import GrammarCompiler
from pd.worker.messages import SUPERVISOR, StartupStep
from pd.worker.rank import Rank, watch_transfers
from pd.worker.router_links import RouterLinks
from pd.worker.spec import WorkerSpec
from pd.worker.watchdog import WatchedLoop
from router import messages
from router.text.grammars.vocabulary import load_vocabulary
from stage.api import EngineStats, Output
from transport.channel import Channel, wait

_REPORT_INTERVAL_S = 0.2
_COPY_POLL_S = 0.002  # the end of a copy wakes nobody
_SEND_S = 0.005  # for a message to leave the process
_SLOWDOWN = 50  # a step may take this many times its estimate, which at first assumes a fast core


class Worker:
    def __init__(self, spec: WorkerSpec, channel: Channel) -> None:
        self._channel = channel
        device_name = "GPU" if spec.stage.device == "cuda" else "CPU"
        self._send(StartupStep(f"loading the model on the {device_name}"))
        rank = Rank(spec)
        stage, self._cores, self._collectives = rank.stage, rank.cores, rank.collectives
        reader = GroupReader(rank.reader, rank.read_pipes)
        self._connector = NixlConnector(spec.id, spec.address, reader, spec.handoff, spec.keys)
        self._send(StartupStep("warming up"))
        self._engine = stage.create_engine(self._connector, self._report_compiling)
        vocab = stage.model.config.vocab_size
        self._grammars = GrammarCompiler(load_vocabulary(Path(spec.folder)), vocab)
        self._routers = RouterLinks(spec.id, spec.routers_address, spec.keys)
        self._kv_cache, self._sources = (
            self._engine.scheduler.kv_cache,
            self._engine.scheduler.sources,
        )
        self._encoder, self._wanted = self._engine.scheduler.encoder, list[messages.WantPixels]()
        self._changes = WeightChanges(stage.weights, self._engine, Path(spec.folder), self._send)
        self._router_names: set[str] = set()
        self._known_peers: set[str] = set()  # also those that are down, which no router may add
        self._reported: EngineStats | None = None
        self._next_report = 0.0
        gc.freeze()  # a full collection would otherwise walk all of torch between two tokens
        info = messages.WorkerInfo(
            signature=stage.weights.signature,
            peer_info=self._connector.peer_info,
            settings=asdict(stage.settings),
            pages=stage.profile.pages,
            max_model_len=stage.max_model_len,
            short_context=stage.profile.short_context,
            max_import_pages=stage.profile.groups.paged.pages_to_move(stage.max_model_len),
            state_pages=stage.profile.groups.state_pages,
            limits=stage.profile.limits,
            vocab=vocab,
            costs=stage.profile.costs,
            gap_target=stage.settings.gap_target,
            caches_prefixes=stage.settings.enable_prefix_caching,
            address=self._routers.address,
            cache_epoch=self._kv_cache.epoch,
            vision=stage.vision,
        )
        self._send(info)

    def loops(self) -> list[WatchedLoop]:
        """Return the loops that must keep making progress: the engine's and the transfer loop."""
        engine, ranks = self._engine, self._collectives
        steps = WatchedLoop.of(
            threading.current_thread(),
            lambda: engine.steps,
            lambda: math.inf if self._changes.is_storing else _SLOWDOWN * engine.expected_step_s,
            lambda: bool(ranks and ranks.is_waiting),
        )
        return [steps, watch_transfers(self._connector.thread)]

    def run(self) -> str:
        """Serve until the connector reports a fatal error, and return that error."""
        while not (fatal_error := self._connector.fatal_error):
            for _, message in self._channel.receive():
                self._handle_news(message)
            for router, message in self._routers.receive():
                self._handle(router, message)
            for request, grammar in self._grammars.take_compiled():
                self._engine.add(request, grammar)
            outputs = self._engine.step(self._before_batch)
            self._report(outputs)
            self._ask_for_pixels()
            self._changes.poll()
            self._report_stats()
            if self._engine.idle:
                if self._cores:
                    self._cores.lend()
                mailboxes = self._connector.events, self._grammars.ready, self._changes.done
                wait_s = _COPY_POLL_S if self._sources.is_copying else _REPORT_INTERVAL_S
                wait([self._channel, self._routers.channel, *mailboxes], wait_s)
        return fatal_error

    def _ask_for_pixels(self) -> None:
        """Ask once for each frame. A router that loses its link to a worker gives the worker up."""
        asked, self._wanted = self._wanted, self._missing()
        for each in self._wanted:
            if (
                each not in asked
                and (router := messages.router_of(each.attempt)) in self._router_names
            ):
                self._routers.channel.send(router, each)

    def _missing(self) -> list[messages.WantPixels]:
        return [messages.WantPixels(request.attempt, at) for request, at in self._encoder.missing]

    def _before_batch(self) -> None:
        self._ask_for_pixels()
        if started := self._engine.scheduler.started:
            self._engine.scheduler.started = []
            for router in self._router_names:
                self._routers.channel.send(router, messages.Started(started))
            time.sleep(_SEND_S)  # since this batch may end the process
        if self._cores:
            self._cores.claim()

    def _handle_news(self, message: object) -> None:
        match message:
            case control.PeerDown(peer):
                self._known_peers.add(peer)
                self._connector.remove_peer(peer)
            case control.RouterDown(router):
                self._routers.forget(router)
                self._router_names.discard(router)
                for attempt in [*self._grammars.compiling, *self._engine.requests]:
                    if messages.router_of(attempt) == router:
                        self._abort(attempt)
            case control.CheckWeights():
                self._changes.check_weights(message)
            case control.StoreWeights():
                if self._cores:
                    self._cores.claim()
                self._changes.store_weights(message)
            case control.AddAdapter():
                self._changes.add_adapter(message)
            case control.RemoveAdapter(adapter):
                self._changes.drop_adapter(adapter)
            case _:
                raise RuntimeError(f"the supervisor sent {message}")

    def _handle(self, router: str, message: Any) -> None:
        def answer(reply: messages.Answer) -> None:
            self._routers.channel.send(router, reply.to(message))

        match message:
            case messages.Submit(requests):
                for request in requests:
                    (self._grammars if request.grammar else self._engine).add(request)
            case messages.Abort(request_id):
                self._abort(request_id)
            case messages.Pixels(frame_hash, rgb):
                self._encoder.receive(frame_hash, rgb)
                self._wanted = list(filter(self._missing().__contains__, self._wanted))
            case messages.AddPeer(peer, peer_info):
                if peer not in self._known_peers:
                    self._known_peers.add(peer)
                    self._connector.add_peer(peer, peer_info)
            case messages.Subscribe():
                self._router_names.add(router)
                host = self._sources.host_pool
                self._routers.subscribe(router, self._kv_cache.pool.announced, host.announced)
                answer(messages.Answer())
            case messages.Ping():
                self._routers.channel.send(router, message)
            case messages.GetSteps():
                answer(messages.Answer(tuple(self._engine.scheduler.cost_model.steps)))
            case messages.ResetPrefixCache(epoch):
                self._engine.scheduler.reset_prefix_cache(epoch)
                self._report([])
                answer(messages.Answer())
            case _:
                raise RuntimeError(f"{router} sent {message}")

    def _abort(self, attempt: str) -> None:
        self._grammars.abort(attempt)
        self._engine.abort(attempt)

    def _report(self, outputs: list[Output]) -> None:
        cached = self._kv_cache.pool.take_cache_events()
        offloaded = self._sources.host_pool.take_cache_events()
        self._routers.report(messages.StepReport(outputs, cached, self._kv_cache.epoch, offloaded))

    def _report_compiling(self, done: int, total: int) -> None:
        text = f"compiling kernels for this and later starts: {done} of {total}"
        self._send(StartupStep(text, done / total))

    def _report_stats(self) -> None:
        is_settled = self._engine.idle and not self._sources.is_copying
        if not is_settled and time.monotonic() < self._next_report:
            return
        if (stats := self._engine.stats()) != self._reported:
            self._reported, self._next_report = stats, time.monotonic() + _REPORT_INTERVAL_S
            self._send(stats)

    def _send(self, message: object) -> None:
        self._channel.send(SUPERVISOR, message)
