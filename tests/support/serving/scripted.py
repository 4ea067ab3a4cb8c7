"""A router and the supervisor's side of it, with scripted workers that speak the real protocols."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

from pd.control.members import Members
from pd.control.relay import Relay
from pd.worker import messages
from router.counters import SharedCounters
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.generation import Generation
from router.fleet.workers import Fleet
from router.messages import (
    CODEC,
    AddPeer,
    Ping,
    StepReport,
    Submit,
    Subscribe,
    WorkerInfo,
    router_of,
)
from router.settings import RouterSettings
from router.supervision import ClusterUpdate, Role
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

    def __init__(self, members, name, info=INFO, codec=messages.CODEC):
        self.name, self._inbox, self._begun = name, asyncio.Queue(), set()
        self.subscriptions = {}
        self.channel = AsyncChannel(name, CODEC, self._take)
        self.info = replace(info, address=self.channel.bind(f"{members.address}.{name}"))
        self._control = AsyncChannel(name, codec, lambda *_: None)
        self._control.connect(messages.SUPERVISOR, members.address)
        self.tell(self.info)

    def tell(self, message):
        self._control.send(messages.SUPERVISOR, message)

    def close(self):
        self.channel.close()
        self._control.close()

    def _take(self, router, message):
        if isinstance(message, Subscribe):
            self.subscriptions[router] = message
        elif not isinstance(message, Ping):
            self._inbox.put_nowait(message)
        elif not self.is_frozen:
            self.channel.send(router, message)

    async def expect(self, kind):
        """The next message of that kind. Only news of peers may come before it."""
        while not isinstance(message := await self._inbox.get(), kind):
            assert isinstance(message, AddPeer)
        return message

    async def next_request(self):
        (request,) = (await self.expect(Submit)).requests
        return request

    def answer(self, request, token=None, finish=None):
        token = None if token is None else Token(token, token % 4 + 1, 0.0)
        report = PrefillStats() if token and request.id not in self._begun else None
        self._begun.add(request.id)
        output = Output(request.id, token, finish, "a reason", report)
        self.channel.send(router_of(request.id), StepReport([output]))


def make(name="r", tenant="", **fields):
    request = replace(REQUEST, id=name, tenant=tenant)
    return Generation(request, [b"prefix"], Detokenizer(lambda _: "", ()), **fields)


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.005)


class Stand:
    """Its first router is named R. The supervisor's messages reach a router at once."""

    def __init__(self, folder, settings):
        self.members = Members(f"ipc://{folder}/s", None, settings, lambda *_: None)
        self.relay, self.settings = Relay(self.members, dict), settings
        self.workers, self.fleets, self.counters = (
            [],
            [],
            SharedCounters.create(2, settings.weights),
        )
        self.fleet, self.dispatcher = self.add_router("R")

    def add_router(self, name):
        def take(update):
            (fleet.apply if isinstance(update, ClusterUpdate) else fleet.apply_load)(update)

        fleet = Fleet(name, None, lambda message: self.relay.handle(name, message), False)
        counters = SharedCounters(self.counters.descriptor, len(self.fleets), self.settings.weights)
        dispatcher = Dispatcher(fleet, self.settings, counters)
        self.fleets.append(fleet)
        for each in self.fleets:
            each.is_shared = len(self.fleets) > 1
        self.relay.add(name, SimpleNamespace(send=take))
        return fleet, dispatcher

    def add(self, name, role, *args, **options):
        self.members.add(name, role).pids = [0]
        self.relay.flush()
        return self.connect(name, *args, **options)

    async def started(self):
        await self.members.started
        self.relay.flush()

    def connect(self, *args, **options):
        self.workers.append(ScriptedWorker(self.members, *args, **options))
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
        await self.started()
        return decode


def play(scenario, folder, **settings):
    """After the scenario, the router must count no load on any worker."""

    async def main():
        stand = Stand(
            folder, RouterSettings(**{"worker_timeout_s": 300, "worker_silence_s": 300} | settings)
        )
        try:
            await asyncio.wait_for(scenario(stand), 30)
            assert not (stand.dispatcher.unfinished or stand.dispatcher.limiter)
            for load in (worker.load for worker in stand.fleet.workers.values()):
                assert not (load.streams or load.context or load.prompts or load.streaming)
                assert not (load.tokens_to_come or load.cached_tokens([b"prefix"]))
        finally:
            for each in (stand.members, *stand.fleets, *stand.workers):
                each.close()

    asyncio.run(main())
