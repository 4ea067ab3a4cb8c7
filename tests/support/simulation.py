"""Real engines and real hand-off state machines over a fake device, network and clock.

Nothing happens until a test makes it happen, so any order of events can be forced. The fake model
hashes all the KV that a real one would read, so a wrong page gives a wrong token.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import count

import numpy as np

from pd.handoff.exporter import Exporter
from pd.handoff.importer import Importer
from pd.handoff.ports import Ports
from pd.handoff.settings import HandoffSettings
from stage.api import Leg, Request, SamplingParams, Token
from stage.cache.layout import PAGE_TOKENS, row_of
from stage.engine import Engine
from stage.scheduler.batch import Operation
from stage.scheduler.scheduler import Scheduler
from stage.settings import StageSettings

VOCAB = 50
POISON = VOCAB  # a prompt that starts with it has non-finite logits


def mix(*values):
    return hash(values) % 2**61


def expected_tokens(request, loops):
    """What the fake model gives, computed with no pages, batches or workers."""
    tokens, planes, outputs = list(request.prompt), [[] for _ in range(loops)], []
    stops = request.params.stop_token_ids
    while len(outputs) < request.params.max_tokens and not (outputs and outputs[-1] in stops):
        state = tokens[len(planes[0])]
        for plane in planes:
            plane.append(state)
            state = mix(*plane)
        if len(planes[0]) == len(tokens):
            tokens.append(state % VOCAB)
            outputs.append(tokens[-1])
    return outputs


def request(name, prompt_len, max_tokens=4, source=None, priority=0, **params):
    prompt = tuple(mix(ord(name[0]), i) % VOCAB for i in range(prompt_len))
    leg = Leg.IMPORT if source else Leg.WHOLE
    return Request(name, prompt, SamplingParams(max_tokens, **params), priority, leg, source)


@dataclass
class FakeTicket:
    device: "FakeDevice"
    batch: object
    tokens: list | None = None

    def done(self):
        return self.tokens is not None

    def collect(self):
        while not self.done():
            self.device.run_one()
        return self.tokens


class FakeDevice:
    """Runs a batch only when told to, or when the engine waits for it."""

    def __init__(self, pages, loops, lazy):
        self.pages = np.zeros((pages, loops, PAGE_TOKENS), np.int64)
        self.rows = np.zeros(pages, np.int64)
        self.queue, self.history, self.lazy = deque(), [], lazy
        self._states, self._tokens = {}, {}

    def submit(self, batch):
        self.history.append(batch)
        self.queue.append(ticket := FakeTicket(self, batch))
        if not self.lazy:
            self.run_one()
        return ticket

    def run_one(self):
        if self.queue:
            ticket = self.queue.popleft()
            ticket.tokens = [
                self._run(span, ticket.batch.operations) for span in ticket.batch.spans
            ]

    def _run(self, span, operations):
        sequence, depth = span.sequence, span.depth
        prompt, pages = sequence.request.prompt, sequence.pages
        in_prompt = span.stop <= len(prompt)
        store, home = (
            (self.rows, row_of(pages, len(prompt))) if in_prompt else (self._states, span.slot)
        )
        states = [] if operations[0] is Operation.PRELUDE else [int(store[home])]
        for operation in operations:
            if operation is Operation.PRELUDE:
                states = prompt[span.start : span.stop] or [self._tokens[span.slot]]
            elif operation is Operation.RECURRENT:
                states = [
                    self._attend(pages, depth, span.start + i, x) for i, x in enumerate(states)
                ]
                depth += 1
            else:
                token = self._tokens[span.slot] = states[-1] % VOCAB
                return None if prompt[0] == POISON else Token(token, depth, 0.0)
        store[home] = states[-1]
        return None

    def _attend(self, pages, plane, position, state):
        self.pages[pages[position // PAGE_TOKENS], plane, position % PAGE_TOKENS] = state
        return mix(*self.pages[pages, plane].ravel()[: position + 1].tolist())


@dataclass(eq=False)
class FakeRead:
    """Copies only when it is finished, from whatever the source holds by then."""

    region: str
    source: np.ndarray
    theirs: list
    target: np.ndarray
    ours: list
    done: bool = False
    error: str | None = None

    def finish(self, error=None):
        self.target[self.ours] = -1 if error else self.source[self.theirs]
        self.done, self.error = True, error


class Node:
    """A worker. It is its own engine's connector, whose calls wait as they do for the thread."""

    def __init__(self, world, name, pages, lazy, settings):
        self.world, self.name = world, name
        self.device = FakeDevice(pages, world.loops, lazy)
        self.seals = np.zeros(pages, np.int64)
        self.regions = {"pages": self.device.pages, "rows": self.device.rows, "seals": self.seals}
        self.events, self.calls, self.reads = [], deque(), []
        ports = Ports(world.handoff, self._send, self.events.append, lambda: world.now, self.seals)
        self.exporter, self.importer = Exporter(ports), Importer(ports, self._read)
        self.scheduler = Scheduler(StageSettings(**settings), pages, world.loops)
        self.engine = Engine(self.scheduler, self.device, self, pages * PAGE_TOKENS)
        self._leases = count()

    def step(self):
        for output in self.engine.step():
            self.world.outputs[output.request_id].append(output)

    def transfer_thread(self):
        while self.calls:
            function, *args = self.calls.popleft()
            function(*args)
        self.exporter.tick()
        self.importer.tick()
        self.reads = [read for read in self.reads if not read.done]

    def poll(self):
        events, self.events[:] = list(self.events), []
        return events

    def open(self, request):
        lease = f"{self.name}/{next(self._leases)}"
        self.calls.append((self.importer.open, lease, request))
        return lease

    def receive(self, lease, pages):
        self.calls.append((self.importer.receive, lease, tuple(pages)))

    def offer(self, lease, pages, ready):
        self.calls.append((self.exporter.offer, lease, tuple(pages), ready))

    def cancel(self, lease, reason):
        self.calls.extend([(self.exporter.cancel, lease, reason), (self.importer.cancel, lease)])

    def _send(self, peer, message):
        self.world.wires[self.name, peer].append(message)
        self.world.sent.append(message)

    def _read(self, peer, region, theirs, ours):
        source = self.world.nodes[peer].regions[region]
        self.reads.append(FakeRead(region, source, list(theirs), self.regions[region], list(ours)))
        return self.reads[-1]


class World:
    def __init__(self, loops=2, **handoff):
        self.loops, self.handoff, self.now = loops, HandoffSettings(**handoff), 0.0
        self.nodes, self.sent = {}, []
        self.wires, self.outputs = defaultdict(deque), defaultdict(list)

    def add_node(self, name, pages=16, lazy=False, **settings):
        self.nodes[name] = Node(self, name, pages, lazy, settings)
        return self.nodes[name]

    def deliver(self, sender, receiver, message):
        self.nodes[receiver].exporter.handle(sender, message)
        self.nodes[receiver].importer.handle(message)

    def turn(self, reads=True):
        """Everything moves on a little, and nothing goes wrong."""
        for node in self.nodes.values():
            node.step()
            node.transfer_thread()
            for read in node.reads if reads else ():
                read.finish()
            for (sender, receiver), wire in list(self.wires.items()):
                while wire:
                    self.deliver(sender, receiver, wire.popleft())

    def run_until(self, condition, reads=True, turns=5000):
        for _ in range(turns):
            if condition():
                return
            self.turn(reads)
        raise AssertionError("it never happened")

    def is_empty(self):
        return not any(
            node.engine.requests
            or node.engine.leases
            or node.scheduler.pages.used
            or node.scheduler.slots.used
            for node in self.nodes.values()
        )

    def settle(self):
        self.turn()
        self.run_until(self.is_empty)

    def tokens(self, name):
        return [output.token.id for output in self.outputs[name] if output.token]

    def assert_right(self, *requests):
        for each in requests:
            assert self.tokens(each.id) == expected_tokens(each, self.loops)
