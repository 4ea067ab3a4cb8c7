"""A worker: one engine, between the router's channel and the connector."""

import gc
import threading
import time
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from pd.handoff.connector import NixlConnector
from pd.host.lending import CoreLender
from pd.worker.spec import WorkerSpec
from pd.worker.watchdog import WatchedLoop
from router.messages import (
    ROUTER,
    Abort,
    AddPeer,
    CacheEvents,
    GetSteps,
    Heartbeat,
    Outputs,
    PeerDown,
    RecentSteps,
    StartupStep,
    Submit,
    WorkerInfo,
)
from stage.api import EngineStats
from stage.devices import open_device
from stage.models.checkpoint import Checkpoint
from stage.startup import Stage
from transport.channel import Channel, wait

_REPORT_EVERY_S = 0.2
_PATIENCE = 50  # times the expected length of a step: the first costs are a guess for a fast core
_LONGEST_READ_S = 60  # on one host, NIXL copies a whole prompt inside one call


class Worker:
    def __init__(self, spec: WorkerSpec, channel: Channel) -> None:
        self._channel = channel
        self._send(
            StartupStep(
                f"loading the model on the {'GPU' if spec.stage.device == 'cuda' else 'CPU'}"
            )
        )
        device = open_device(spec.stage, spec.memory, spec.gpu_sharers)
        self._cores = CoreLender(spec.cores, device.set_num_threads) if spec.cores else None
        stage = Stage(Checkpoint(Path(spec.folder)), spec.stage, device)
        self._connector = NixlConnector(
            spec.id, spec.address, stage.buffers.transfer_regions, spec.handoff, spec.keys
        )
        self._connector.thread.call(device.attach)
        self._send(StartupStep("warming up (the first start compiles kernels)"))
        self._engine = stage.create_engine(self._connector)
        self._reported: EngineStats | None = None
        self._next_report = 0.0
        gc.freeze()  # a full collection would otherwise walk all of torch between two tokens
        self._send(
            WorkerInfo(
                signature=stage.signature,
                peer_info=self._connector.peer_info,
                settings=asdict(stage.settings),
                pages=stage.profile.pages,
                max_model_len=stage.max_model_len,
                limits=stage.limits,
                vocab=stage.model.config.vocab_size,
                costs=stage.profile.costs,
                gap_target=stage.settings.gap_target,
                caches_prefixes=stage.settings.enable_prefix_caching,
            )
        )

    def loops(self) -> list[WatchedLoop]:
        """Those that must keep turning."""
        engine, transfer = self._engine, self._connector.thread
        return [
            WatchedLoop.of(
                threading.current_thread(),
                lambda: engine.steps,
                lambda: _PATIENCE * engine.expected_step_s,
            ),
            WatchedLoop.of(transfer, lambda: transfer.turns, lambda: _LONGEST_READ_S),
        ]

    def run(self) -> str:
        """Serve until this worker is unfit, and return why."""
        while not (fatal_error := self._connector.fatal_error):
            for _, message in self._channel.receive():
                self._handle(message)
            if self._cores:
                self._cores.borrow()
            outputs = self._engine.step()
            if events := self._engine.take_cache_events():
                self._send(CacheEvents(events))
            if outputs:
                self._send(Outputs(outputs))
            self._report()
            if self._engine.idle:
                with self._cores.lent() if self._cores else nullcontext():
                    wait([self._channel], self._connector.events, _REPORT_EVERY_S)
        return fatal_error

    def _handle(self, message: object) -> None:
        match message:
            case Submit(requests):
                for request in requests:
                    self._engine.add(request)
            case Abort(request_id):
                self._engine.abort(request_id)
            case AddPeer(peer, peer_info):
                self._connector.add_peer(peer, peer_info)
            case PeerDown(peer):
                self._connector.remove_peer(peer)
                self._send(Heartbeat())
            case GetSteps():
                self._send(RecentSteps(self._engine.recent_steps()))
            case _:
                raise RuntimeError(f"the router sent {message}")

    def _report(self) -> None:
        if not self._engine.idle and time.monotonic() < self._next_report:
            return
        if (stats := self._engine.stats()) != self._reported:
            self._reported, self._next_report = stats, time.monotonic() + _REPORT_EVERY_S
            self._send(stats)

    def _send(self, message: object) -> None:
        self._channel.send(ROUTER, message)
