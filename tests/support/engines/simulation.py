"""Real engines and real hand-off state machines over a fake device, network and clock.

Nothing happens until a test makes it happen, so any order of events can be forced. The fake model
hashes all the KV that a real one would read, so a wrong page gives a wrong token.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from itertools import count, product

import numpy as np

from pd.handoff.context import HandoffContext
from pd.handoff.exporter import Exporter
from pd.handoff.importer import Importer
from pd.handoff.settings import HandoffSettings
from stage.api import PAGE_TOKENS, Phase, Request, SamplingParams, Token
from stage.cache.layout import state_row
from stage.engine import Engine
from stage.scheduler.batch import CodaPurpose, Operation, PassResult
from stage.scheduler.cost_model import EngineProfile
from stage.scheduler.exits import loop_limits
from stage.scheduler.scheduler import Scheduler
from stage.settings import StageSettings

VOCAB = 50
POISON = VOCAB  # a prompt that starts with it has non-finite logits


def mix(*values):
    return hash(values) % 2**50


def loop(plane, depth):
    """The state of a plane's last token. Its low bits are fixed by the first loop."""
    return mix(*plane) * 64 + (plane[-1] % 64 if depth else mix(*plane) % VOCAB)


def choose(state):
    """Mostly the first loop's choice, so that drafts are often right and often wrong."""
    return state % 64 if state // 64 % 6 else state // 64 % VOCAB


def gate(state):
    return state // 64 % 1000 / 1500


def exit_depth(settings, params, output, gates):
    """The exit rules, written out from a token's gates after every loop."""
    most = params.max_loops or len(gates)
    least, threshold = params.min_loops or min(2, most), params.exit_threshold or 1
    if settings.exit_mode == "trace":
        trace = settings.exit_trace
        return min(most, trace[(params.seed + output) % len(trace)])
    for r in range(1, most):
        if settings.exit_mode == "convergence":
            if r >= least and gates[r - 1] > threshold:
                return r
        elif settings.exit_mode == "random_lookahead":
            if r + 1 >= least and gates[r - 1] >= threshold:
                return r + 1
        elif r >= least and 1 - math.prod(1 - each for each in gates[:r]) >= threshold:
            return r + (settings.exit_mode == "delayed")
    return most


def embed(token, is_short):
    """As with LongRoPE, all KV depends on whether its sequence is short."""
    return token + 64 * is_short


def expected(request, loops, settings, short_context=0):
    """The fake model's scores, and outputs with their depths: no pages, batches or workers."""
    params, planes, scores, outputs = request.params, [[] for _ in range(loops)], [], []

    fed, is_short = [], len(request.prompt) <= short_context

    def feed(token, output=None, depth=None):
        states = [embed(token, is_short)]
        for index, plane in enumerate(planes):
            states.append(loop([*plane, states[-1]], index))
        gates = [gate(state) for state in states[1:]]
        depth = depth or (loops if output is None else exit_depth(settings, params, output, gates))
        fed.append((token, depth))
        for index, plane in enumerate(planes):
            plane.append(states[min(index, depth - 1)])
        return states[depth], depth

    exit_from = len(request.prompt) if params.exit_from is None else params.exit_from
    for at, token in enumerate(request.prompt):
        state, depth = feed(token, at - exit_from if at >= exit_from else None)
        scores.append(gate(state))
    while len(outputs) < params.max_tokens:
        outputs.append((choose(state), depth))
        if choose(state) in params.stop_token_ids:
            break
        if len(fed) == short_context:
            is_short, planes = False, [[] for _ in range(loops)]
            for at, (token, depth) in enumerate(fed.copy()):
                if at < len(request.prompt):  # the prompt's gates are read again
                    feed(token, at - exit_from if at >= exit_from else None)
                else:
                    feed(token, depth=depth)
        state, depth = feed(choose(state), len(request.prompt) - exit_from + len(outputs) - 1)
    return scores[:-1] if params.prompt_logprobs is not None else [], outputs


def request(name, prompt_len, max_tokens=4, source=None, priority=0, **params):
    prompt = tuple(mix(ord(name[0]), i) % VOCAB for i in range(prompt_len))
    phase = Phase.IMPORT if source else Phase.WHOLE
    return Request(name, prompt, SamplingParams(max_tokens, **params), priority, phase, source)


@dataclass
class FakeTicket:
    device: "FakeDevice"
    batch: object
    results: list | None = None

    def done(self):
        return self.results is not None

    def collect(self):
        while not self.done():
            self.device.run_one()
        return self.results


class AnyTokens:
    """A grammar that allows everything, but for which the scheduler must wait all the same."""

    is_complete, error = False, ""

    def accept(self, token):
        pass


class FakeDevice:
    """Runs a batch only when told to, or when the engine waits for it."""

    def __init__(self, pages, loops, lazy):
        self.pages = np.zeros((pages, loops, PAGE_TOKENS), np.int64)
        self.rows = np.zeros(pages, np.int64)
        self.queue, self.history, self.lazy = deque(), [], lazy
        self._states, self._tokens = {}, {}

    def submit(self, batch):
        self.history.append(batch)
        for each in batch.passes:
            for span in each.spans if each.purpose is CodaPurpose.OUTPUT else ():
                known = len(span.sequence.tokens) + len(span.sequence.drafts)
                assert known == span.stop or not span.sequence.grammar, "a mask came too early"
        self.queue.append(ticket := FakeTicket(self, batch))
        if not self.lazy:
            self.run_one()
        return ticket

    def run_one(self):
        if self.queue:
            ticket = self.queue.popleft()
            ticket.results = [self._run(each) for each in ticket.batch.passes]

    def swap_out(self, sequence, pages):
        store, state_index = self._state_index(sequence, len(sequence.tokens) - 1)
        return self.pages[sequence.page_table[:pages]], store[
            state_index
        ] if store is self.rows else store.get(state_index)

    def swap_in(self, sequence, snapshot, cached):
        pages, state = snapshot
        self.pages[sequence.page_table[cached : len(pages)]] = pages[cached:]
        store, state_index = self._state_index(sequence, len(sequence.tokens) - 1)
        store[state_index] = state

    def _state_index(self, sequence, position, span=None):
        if span and span.offset is not None:
            return self._states, span.offset + position - span.start
        if position < sequence.prompt_len:
            return self.rows, state_row(sequence.page_table, sequence.prompt_len)
        return self._states, (sequence.slot, position)

    def _run(self, current):
        result = PassResult()
        for span in current.spans:
            tokens = [self._row(current, span, at, result) for at in range(span.start, span.stop)]
            if current.operation is Operation.CODA:
                poisoned = span.sequence.tokens[0] == POISON
                result.tokens.append([None if poisoned else token for token in tokens if token])
        for span in current.spans:
            for at, plane in product(range(span.start, span.stop), span.skipped):
                planes = self.pages[
                    span.sequence.page_table[at // PAGE_TOKENS], :, at % PAGE_TOKENS
                ]
                planes[plane] = planes[span.skipped.start - 1]
        return result

    def _row(self, current, span, at, result):
        sequence = span.sequence
        store, state_index = self._state_index(sequence, at, span)
        if current.operation is Operation.PRELUDE:
            is_known = at < len(sequence.tokens)
            if span.offset is None and at > span.start:
                store[state_index] = sequence.drafts[at - span.start - 1]
            else:
                store[state_index] = (
                    sequence.tokens[at] if is_known else self._tokens[sequence.slot, at]
                )
            store[state_index] = embed(store[state_index], sequence.is_short)
        elif current.operation is Operation.RECURRENT:
            self.pages[sequence.page_table[at // PAGE_TOKENS], span.depth, at % PAGE_TOKENS] = (
                store[state_index]
            )
            plane = self.pages[sequence.page_table, span.depth].ravel()[: at + 1].tolist()
            store[state_index] = loop(plane, span.depth)
            if span.gate:
                result.gates.append(gate(store[state_index]))
        elif current.purpose is not CodaPurpose.CHUNK:
            token = self._tokens[sequence.slot, at + 1] = choose(int(store[state_index]))
            return Token(token, span.depth, 0.0)
        elif at + 1 == sequence.prompt_len:
            self.rows[state_row(sequence.page_table, sequence.prompt_len)] = store[state_index]
        elif sequence.needs_prompt_logprobs:
            return Token(sequence.tokens[at + 1], span.depth, gate(store[state_index]))
        return None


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

    quarantined_pages, transferred = 0, (0, 0.0)

    def __init__(self, world, name, pages, lazy, settings):
        self.world, self.name = world, name
        self.device = FakeDevice(pages, world.loops, lazy)
        self.seals = np.zeros(pages, np.int64)
        self.regions = {"pages": self.device.pages, "rows": self.device.rows, "seals": self.seals}
        self.events, self.calls, self.reads = [], deque(), []
        context = HandoffContext(
            world.handoff, self._send, self.events.append, lambda: world.now, self.seals
        )
        self.exporter, self.importer = Exporter(context), Importer(context, self._read)
        self.settings = replace(world.settings, **settings)
        profile = EngineProfile(pages, world.loops, short_context=world.short_context)
        self.scheduler = Scheduler(self.settings, profile, self.device)
        self.scheduler.cost_model.observe = lambda *_: None  # real time would make runs differ
        self.kv_cache, self.admission = self.scheduler.kv_cache, self.scheduler.admission
        limits = loop_limits(self.settings, world.loops, has_gate=True)
        self.engine = Engine(self.scheduler, self.device, self, pages * PAGE_TOKENS, limits)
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

    def receive(self, lease, pages, cached):
        self.calls.append((self.importer.receive, lease, tuple(pages), cached))

    def offer(self, lease, pages, ready):
        self.calls.append((self.exporter.offer, lease, tuple(pages), ready))

    def commit(self, lease, pages, report):
        self.calls.append((self.exporter.commit, lease, tuple(pages), report))

    def cancel(self, lease, reason):
        self.calls.extend([(self.exporter.cancel, lease, reason), (self.importer.cancel, lease)])

    def _send(self, peer, message):
        self.world.wires[self.name, peer].append(message)
        self.world.sent.append(message)

    def _read(self, peer, region, theirs, ours):
        queued = (s for ticket in self.device.queue for s in ticket.batch.sequences)
        writing = {page for s in queued for page in s.page_table[s.num_cached_pages :]}
        assert writing.isdisjoint(ours), "a read was posted over the device's own work"
        source = self.world.nodes[peer].regions[region]
        self.reads.append(FakeRead(region, source, list(theirs), self.regions[region], list(ours)))
        return self.reads[-1]


class World:
    def __init__(self, loops=2, short_context=0, **settings):
        self.short_context = short_context
        self.loops, self.handoff, self.now = loops, HandoffSettings(), 0.0
        self.settings = StageSettings(**settings)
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
            or node.kv_cache.pool.num_used
            or node.kv_cache.slots.num_used
            for node in self.nodes.values()
        )

    def settle(self):
        self.turn()
        self.run_until(self.is_empty)

    def tokens(self, name):
        return [output.token.id for output in self.outputs[name] if output.token]

    def expected(self, request):
        return expected(request, self.loops, self.settings, self.short_context)

    def expected_tokens(self, request):
        return [token for token, _ in self.expected(request)[1]]

    def assert_right(self, *requests):
        for each in requests:
            outputs = self.outputs[each.id]
            scores = [token.logprob for token in outputs[0].prefill_stats.prompt_logprobs]
            tokens = [(output.token.id, output.token.depth) for output in outputs if output.token]
            right_scores, right_tokens = self.expected(each)
            assert (scores, tokens) == (right_scores, right_tokens[len(each.outputs) :]), "wrong"
