"""Simulated workers for the router's benchmark. They speak the protocols and compute nothing."""

import asyncio
import multiprocessing
import os
import signal
import sys
import tempfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from multiprocessing.connection import Connection
from multiprocessing.queues import SimpleQueue
from typing import NamedTuple

import uvloop
import zmq

from pd import cluster, config
from pd.logs import set_up_logging
from pd.worker import messages as control
from pd.worker.spec import LaunchRequest
from router import messages
from router.messages import StepReport, WorkerInfo
from router.supervision import Heartbeat
from stage import api
from stage.api import Costs, EngineStats, FinishReason, LoopLimits, Output, Request, Token
from transport.channel import AsyncChannel
from transport.keys import CurveKeys
from transport.memory import PeerInfo

from lib import SMOLLM

COSTS = Costs(coda=2e-4, loop=4e-3, row=2e-5, kv_read=5e-8, attention=1e-9)  # roughly a GPU's
MEASURED = {"costs": COSTS, "timed_steps": 50, "timed_chunks": 50}
LIMITS = LoopLimits(1, False, 1, 1, 1.0)
PAGES = 2**13
SIZES = {"max_num_seqs": 256}, PAGES, PAGES * api.PAGE_TOKENS
INFO = WorkerInfo({}, PeerInfo("", ()), *SIZES, LIMITS, 49152, COSTS)
STEP_S, REPORT_EVERY_S = 0.01, 0.2
ANY_PORT = "tcp://127.0.0.1:*"


class SimulatedWorker:
    """Each step gives each of its streams a token. Its prefix cache evicts the least recent."""

    info = INFO

    def __init__(self, launch: LaunchRequest, keys: CurveKeys, peers: dict, busy: dict) -> None:
        self._peers, self._busy = peers, busy
        self._streams: dict[str, tuple[Request, int, api.PrefillStats | None]] = {}
        self._cache, self._routers = OrderedDict[bytes, None](), list[str]()
        self._reported = None
        self._channel = AsyncChannel(launch.id, messages.CODEC, self._handle, keys)
        self._control = AsyncChannel(launch.id, control.CODEC, lambda *_: None, keys)
        self._control.connect(control.SUPERVISOR, launch.supervisor)
        address = self._channel.bind(ANY_PORT)
        self._control.send(control.SUPERVISOR, replace(self.info, address=address))

    def _handle(self, router: str, message: object) -> None:
        match message:
            case messages.Subscribe():
                self._routers.append(router)
                self._channel.send(router, messages.Answer().to(message))
            case messages.Submit(requests):
                for request in requests:
                    hashes = api.prefix_hashes(request.prompt, request.namespace.root)
                    pages = self._peers.get(request.source, self).compute(hashes)
                    self.compute(hashes)
                    stats = api.PrefillStats(pages * api.PAGE_TOKENS)
                    self._streams[request.id] = request, 0, stats
                self._busy[self] = None
            case messages.Abort(name):
                self._streams.pop(name, None)

    def compute(self, hashes: list[bytes]) -> int:
        """Cache a prompt's pages, tell the routers, and return how many were cached before."""
        hits = len(list(takewhile(self._cache.__contains__, hashes)))
        events = dict.fromkeys(hashes[hits:], True)
        for prefix in reversed(hashes):
            self._cache[prefix] = None
            self._cache.move_to_end(prefix)
        while len(self._cache) > PAGES:
            events[self._cache.popitem(last=False)[0]] = False
        for router in self._routers if events else ():
            self._channel.send(router, StepReport([], events))
        self._reported = None
        return hits

    def step(self) -> None:
        outputs = defaultdict(list)
        for name, (request, made, stats) in list(self._streams.items()):
            self._streams[name] = request, made + 1, None
            finish = FinishReason.LENGTH if made + 1 == request.params.max_tokens else None
            token = Token(1000 + (request.prompt[-1] + 37 * made) % 20000, 1, -1.0)
            outputs[messages.router_of(name)].append(Output(name, token, finish, "", stats))
            if finish:
                del self._streams[name]
        for router, share in outputs.items():
            self._channel.send(router, StepReport(share))
        if not self._streams:
            del self._busy[self]

    def report(self, beats: bool) -> None:
        """Send heartbeats, and stats while busy, as often as a real worker does."""
        if beats:
            self._control.send(control.SUPERVISOR, Heartbeat())
        if self._streams or self._reported != 0:
            self._reported = len(self._streams)
            self._control.send(control.SUPERVISOR, EngineStats(self._reported, **MEASURED))


def run_workers(launches: SimpleQueue, keys: CurveKeys, kind: type, cores: Set[int]) -> None:
    workers: dict[str, SimulatedWorker] = {}
    busy: dict[SimulatedWorker, None] = {}

    async def step() -> None:
        while True:
            pause = asyncio.create_task(asyncio.sleep(STEP_S))
            await asyncio.sleep(0)
            for worker in list(busy):
                worker.step()
            await pause

    async def report() -> None:
        for turn in count():
            await asyncio.sleep(REPORT_EVERY_S)
            for worker in workers.values():
                worker.report(turn % int(control.HEARTBEAT_INTERVAL_S / REPORT_EVERY_S) == 0)

    async def launch_all() -> None:
        while launch := await asyncio.to_thread(launches.get):
            workers[launch.id] = kind(launch, keys, workers, busy)

    async def run() -> None:
        await asyncio.gather(step(), report(), launch_all())

    os.sched_setaffinity(0, cores)
    zmq.Context.instance().set(zmq.MAX_SOCKETS, 2**14)
    uvloop.run(run())


class SimulatedLauncher:
    """All its workers live in one process, on other cores than the routers'."""

    address = ANY_PORT

    def __init__(self, kind: type, cores: Set[int]) -> None:
        context = multiprocessing.get_context("spawn")
        self.keys, self._launches = CurveKeys.generate(), context.SimpleQueue()
        arguments = self._launches, self.keys, kind, cores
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

    def cpu_s(self, rank: int) -> float:
        return 0.0

    def kill(self) -> None:
        self.killed.set()

    async def wait(self) -> str:
        await self.killed.wait()
        return "it was killed"


class Simulated(NamedTuple):
    url: str


def _supervise(kind: type, given: dict, parent: Connection) -> None:
    settings = config.load(None, {"model": SMOLLM, "port": 0, "load_format": "dummy", **given})
    with tempfile.TemporaryFile() as log:  # which gets a line for each request
        os.dup2(log.fileno(), sys.stderr.fileno())
    set_up_logging(settings.cluster.logs)
    cores = os.sched_getaffinity(0)
    cluster.serve(settings, lambda *_: None, parent.send, lambda *_: SimulatedLauncher(kind, cores))


@contextmanager
def simulated_cluster(kind: type, **given: object) -> Iterator[Simulated]:
    """Run real routers and a real supervisor, with workers of this kind."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_supervise, args=(kind, given, theirs))).start()
    theirs.close()
    try:
        yield Simulated(ours.recv())
    finally:
        os.kill(process.pid, signal.SIGINT)
        process.join()
