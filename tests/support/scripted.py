"""The router with scripted workers that speak the real protocol."""

import asyncio
from dataclasses import replace

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.generation import Generation
from router.fleet.workers import Fleet, Role
from router.messages import CODEC, ROUTER, AddPeer, Heartbeat, Outputs, PeerDown, Submit, WorkerInfo
from router.settings import RouterSettings
from router.text.detokenizer import Detokenizer
from stage.api import (
    Costs,
    LoopLimits,
    Output,
    PrefillStats,
    Request,
    SamplingParams,
    Token,
)
from transport.channel import AsyncChannel
from transport.memory import AgentInfo, PeerInfo

LIMITS = LoopLimits(1, False, 1, 1, 1.0)
PEER_INFO = PeerInfo("nowhere", (AgentInfo(b"", {}),))
SIGNATURE = {"dtype": "float32", "page layout": "usual"}
INFO = WorkerInfo(SIGNATURE, PEER_INFO, {}, 8, 128, LIMITS, 100, Costs(1, 1, 1, 1, 1))
REQUEST = Request("r", (1, 2, 3), SamplingParams())


class ScriptedWorker:
    is_frozen = False

    def __init__(self, fleet, name, info=INFO, codec=CODEC):
        self.name, self._inbox, self._begun = name, asyncio.Queue(), set()
        self.channel = AsyncChannel(name, codec, self._take)
        self.channel.connect(ROUTER, fleet.address)
        self.channel.send(ROUTER, info)

    def _take(self, _, message):
        self._inbox.put_nowait(message)
        if isinstance(message, PeerDown) and not self.is_frozen:
            self.channel.send(ROUTER, Heartbeat())

    async def expect(self, kind):
        """The next message of that kind. Only news of peers may come before it."""
        while not isinstance(message := await self._inbox.get(), kind):
            assert isinstance(message, AddPeer | PeerDown)
        return message

    async def next_request(self):
        (request,) = (await self.expect(Submit)).requests
        return request

    def answer(self, request, token=None, finish=None):
        token = None if token is None else Token(token, token % 4 + 1, 0.0)
        report = PrefillStats() if token and request.id not in self._begun else None
        self._begun.add(request.id)
        self.channel.send(ROUTER, Outputs([Output(request.id, token, finish, "a reason", report)]))


def make(name="r", **fields):
    return Generation(
        replace(REQUEST, id=name), [b"prefix"], Detokenizer(lambda _: "", ()), **fields
    )


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.005)


class Stand:
    def __init__(self, folder, settings):
        self.fleet = Fleet(
            f"ipc://{folder}/router", None, settings.worker_timeout_s, lambda *_: None
        )
        self.dispatcher = Dispatcher(self.fleet, settings)
        self.workers = []

    def add(self, name, role, *args, **options):
        self.fleet.add(name, role).pids = [0]
        return self.connect(name, *args, **options)

    def connect(self, *args, **options):
        self.workers.append(ScriptedWorker(self.fleet, *args, **options))
        return self.workers[-1]

    async def join(self, name, role=Role.BOTH):
        worker = self.add(name, role)
        await eventually(lambda: self.fleet.workers[name].info)
        return worker

    def run(self, name="r"):
        return self.dispatcher.run([make(name)])

    async def pair(self):
        self.add("p", Role.PREFILL)
        decode = self.add("d", Role.DECODE)
        await self.fleet.started
        return decode


def play(scenario, folder, **settings):
    """After the scenario, the router must count no load on any worker."""

    async def main():
        stand = Stand(folder, RouterSettings(**{"worker_timeout_s": 300} | settings))
        try:
            await asyncio.wait_for(scenario(stand), 30)
            assert not (stand.dispatcher.unfinished or stand.dispatcher.limiter)
            for load in (worker.load for worker in stand.fleet.workers.values()):
                assert not (load.streams or load.context or load.prompts or load.streaming)
                assert not (load.tokens_to_come or load.cached_tokens([b"prefix"]))
        finally:
            stand.fleet.close()
            for worker in stand.workers:
                worker.channel.close()

    asyncio.run(main())
