"""Simulated workers for the router's benchmark. They speak the protocol and compute nothing."""

import asyncio
import multiprocessing
import os
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.queues import SimpleQueue

import uvloop

from pd.launchers.base import LaunchRequest
from router import messages
from router.messages import CODEC, HEARTBEAT_INTERVAL_S, ROUTER, WorkerInfo
from stage import api
from stage.api import Costs, EngineStats, FinishReason, LoopLimits, Output, Request, Token
from transport.channel import AsyncChannel
from transport.keys import CurveKeys
from transport.memory import PeerInfo

COSTS = Costs(coda=2e-4, loop=4e-3, row=2e-5, kv_read=5e-8, attention=1e-9)  # roughly a GPU's
MEASURED = {"costs": COSTS, "timed_steps": 50, "timed_chunks": 50}
LIMITS = LoopLimits(1, False, 1, 1, 1.0)
INFO = WorkerInfo({}, PeerInfo("", ()), {}, 2**16, 8192, LIMITS, 49152, COSTS)
REPORT_EVERY_S = 0.2
_FIRST = api.PrefillStats()


class SimulatedWorker:
    """Each step gives each of its streams a token, in one message."""

    def __init__(self, launch: LaunchRequest, keys: CurveKeys, step_s: float, peers: dict) -> None:
        self._step_s, self._workers = step_s, peers
        self._streams: dict[str, tuple[Request, int]] = {}
        self.has_changed = False
        self._stepping: asyncio.Task | None = None
        self.channel = AsyncChannel(launch.name, CODEC, self._handle, keys)
        self.channel.connect(ROUTER, launch.router)
        self.channel.send(ROUTER, INFO)
        self._reporting = asyncio.create_task(self._report())

    def _handle(self, _: str, message: object) -> None:
        match message:
            case messages.Submit(requests):
                for request in requests:
                    self._streams[request.id] = request, 0
                    cached = dict.fromkeys(api.prefix_hashes(request.prompt), True)
                    for worker in {self, self._workers.get(request.source, self)}:
                        worker.channel.send(ROUTER, messages.CacheEvents(cached))
                        worker.has_changed = True
                if not self._stepping or self._stepping.done():
                    self._stepping = asyncio.create_task(self._step())
            case messages.Abort(name):
                self._streams.pop(name, None)

    async def _step(self) -> None:
        while self._streams:
            await asyncio.sleep(self._step_s)
            outputs = []
            for name, (request, made) in list(self._streams.items()):
                self._streams[name] = request, made + 1
                finish = FinishReason.LENGTH if made + 1 == request.params.max_tokens else None
                token = Token(1000 + (request.prompt[-1] + 37 * made) % 20000, 1, -1.0)
                outputs.append(Output(name, token, finish, "", None if made else _FIRST))
                if finish:
                    del self._streams[name]
            self.channel.send(ROUTER, messages.Outputs(outputs))

    async def _report(self) -> None:
        """Send heartbeats, and stats while busy, as often as a real worker does."""
        for turn in count():
            await asyncio.sleep(REPORT_EVERY_S)
            if turn % int(HEARTBEAT_INTERVAL_S / REPORT_EVERY_S) == 0:
                self.channel.send(ROUTER, messages.Heartbeat())
            if self._streams or self.has_changed:
                self.has_changed = False
                self.channel.send(ROUTER, EngineStats(len(self._streams), **MEASURED))


def run_workers(launches: SimpleQueue, keys: CurveKeys, step_s: float, cores: Set[int]) -> None:
    async def run() -> None:
        workers: dict[str, SimulatedWorker] = {}
        while launch := await asyncio.to_thread(launches.get):
            workers[launch.name] = SimulatedWorker(launch, keys, step_s, workers)

    os.sched_setaffinity(0, cores)
    uvloop.run(run())


class SimulatedLauncher:
    """All its workers live in one process, on other cores than the router's."""

    address = "tcp://127.0.0.1:*"

    def __init__(self, step_s: float, cores: Set[int]) -> None:
        context = multiprocessing.get_context("spawn")
        self.keys, self._launches = CurveKeys.generate(), context.SimpleQueue()
        arguments = self._launches, self.keys, step_s, cores
        self._process = context.Process(target=run_workers, args=arguments, daemon=True)
        self._process.start()

    def assign_slots(self, roles: Mapping) -> Set[int]:
        return set()

    async def start(self, launch: LaunchRequest) -> "_SimulatedProcess":
        self._launches.put(launch)
        return _SimulatedProcess()

    def close(self) -> None:
        self._process.kill()


@dataclass
class _SimulatedProcess:
    pids: tuple[int, ...] = (0,)
    host: str = "simulated"
    killed: asyncio.Event = field(default_factory=asyncio.Event)

    def kill(self) -> None:
        self.killed.set()

    async def wait(self) -> str:
        await self.killed.wait()
        return "it was killed"
