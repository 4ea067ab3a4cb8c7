"""Real engines and real hand-off state machines over a fake device, network and clock.

Nothing happens until a test makes it happen, so any order of events can be forced. The fake model
hashes all the KV that a real one would read, so a wrong page gives a wrong token. Its recurrent
state changes with every token, so a token that runs twice or from the wrong snapshot does too.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, product

import numpy as np

from pd.handoff.context import HandoffContext
from pd.handoff.exporter import Exporter
from pd.handoff.importer import Importer
from pd.handoff.seals import SEALS_PER_PAGE, SealAllocator
from pd.handoff.settings import HandoffSettings
from stage.api import PAGE_TOKENS, Phase, Request, SamplingParams, Token
from stage.cache.groups import CacheGroups
from stage.cache.kinds import Full, Recurrent, Window
from stage.engine import Engine
from stage.scheduler.batch import CodaPurpose, Operation, PassResult
from stage.scheduler.exits import loop_limits
from stage.scheduler.profile import EngineProfile
from stage.scheduler.scheduler import Scheduler
from stage.settings import StageSettings
from tests.support.engines.fake_tiers import FakeCopier, FakeDisk

VOCAB = 50
DENSE = (Full(),)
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


def attend(kind, known):
    """What a layer of this kind reads for the last token. A made-up kind says so itself."""
    if isinstance(kind, Recurrent):
        return [reduce(mix, known, piece) for piece in range(kind.pages)]
    if isinstance(kind, Full | Window):
        return known[-getattr(kind, "size", len(known)) :]
    return kind.attend(known)


def expected(request, loops, settings, short_context=0, kinds=DENSE):
    """The fake model's scores, and outputs with their depths: no pages, batches or workers."""
    params, planes, scores, outputs = request.params, [[] for _ in range(loops)], [], []

    fed, is_short = [], len(request.prompt) <= short_context

    def feed(token, output=None, depth=None):
        states = [embed(token, is_short)]
        for index, plane in enumerate(planes):
            known = [*plane, states[-1]]
            read = [each for kind in kinds for each in attend(kind, known)]
            states.append(loop(read, index))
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
    copies: dict  # of each sequence, as it was at submit
    tables: np.ndarray  # likewise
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
    """Runs a batch only when told to, or when the engine waits for it.

    Like a real one, it reads sequences only at submit, and knows page tables only by their updates.
    """

    def __init__(self, pages, loops, kinds, slots, lazy):
        self.pages = np.zeros((pages + 1, loops, PAGE_TOKENS), np.int64)  # the last is `NO_PAGE`
        self.rows = np.zeros(pages, np.int64)
        self.queue, self.history, self.lazy = deque(), [], lazy
        self._kinds, self._tables = kinds, np.zeros((min(slots, pages), len(kinds), pages), int)
        self._paged = len(CacheGroups(kinds).paged)
        self._states, self._tokens = {}, {}

    def submit(self, batch):
        self.history.append(batch)
        for each in batch.passes:
            for span in each.spans if each.purpose is CodaPurpose.OUTPUT else ():
                known = len(span.sequence.tokens) + len(span.sequence.drafts)
                assert known == span.stop or not span.sequence.grammar, "a mask came too early"
        for slot, updates in batch.table_updates.items():
            for group, first, pages in updates:
                self._tables[slot, group, first : first + len(pages)] = pages
        copies = {s: replace(s, tokens=s.tokens[:], drafts=s.drafts[:]) for s in batch.sequences}
        self.queue.append(ticket := FakeTicket(self, batch, copies, self._tables.copy()))
        if not self.lazy:
            self.run_one()
        return ticket

    def run_one(self):
        if self.queue:
            ticket = self.queue.popleft()
            ticket.results = [self._run(each, ticket) for each in ticket.batch.passes]

    def pages_to_be_written(self):
        pages = set()
        for ticket in self.queue:
            for span in (span for each in ticket.batch.passes for span in each.spans):
                tables = ticket.tables[span.sequence.slot]
                entries = [at // PAGE_TOKENS for at in range(span.start, span.stop)]
                pages.update(tables[: self._paged, entries].flat)
                pages.update(*(self._block(tables, block) for block in span.blocks[1:]))
        return pages

    def _block(self, tables, block):
        return tables[-1, block * self._kinds[-1].pages :][: self._kinds[-1].pages]

    def _recur(self, span, tables, at, value):
        """Return the state after a row. Each of its pages has one number."""
        source, *targets = span.blocks
        if at == span.start:
            stored = self.pages[self._block(tables, source), 0, 0].tolist()
            self._running = stored if at else range(len(stored))
        self._running = [mix(each, int(value)) for each in self._running]
        if (index := at + len(targets) - span.stop) >= 0:
            self.pages[self._block(tables, targets[index])] = np.c_[self._running][:, None]
        return self._running

    def newest_state(self, sequence):
        if len(sequence.tokens) == sequence.prompt_len <= sequence.page_tables.capacity:
            return self.rows, sequence.page_tables.state_row(sequence.prompt_len)
        return self._states, (sequence.slot, len(sequence.tokens) - 1)

    def _run(self, current, ticket):
        result = PassResult()
        for span in current.spans:
            sequence, tables = ticket.copies[span.sequence], ticket.tables[span.sequence.slot]
            rows = range(span.start, span.stop)
            tokens = [self._row(current, span, sequence, tables, at, result) for at in rows]
            if current.operation is Operation.CODA:
                poisoned = sequence.tokens[0] == POISON
                result.tokens.append([None if poisoned else token for token in tokens if token])
        for span in current.spans:
            for at, plane in product(range(span.start, span.stop), span.skipped):
                pages, token = (
                    ticket.tables[span.sequence.slot, :, at // PAGE_TOKENS],
                    at % PAGE_TOKENS,
                )
                self.pages[pages, plane, token] = self.pages[pages, span.skipped.start - 1, token]
        return result

    def _row(self, current, span, sequence, tables, at, result):
        entry, token = divmod(at, PAGE_TOKENS)
        store, index = self._states, (sequence.slot, at)
        if span.offset is not None:
            index = span.offset + at - span.start
        elif at < sequence.prompt_len:
            store, index = self.rows, tables[0, entry]
        if current.operation is Operation.PRELUDE:
            if span.offset is None and at > span.start:
                fed = sequence.drafts[at - span.start - 1]
            else:
                is_known = at < len(sequence.tokens)
                fed = sequence.tokens[at] if is_known else self._tokens[sequence.slot, at]
            store[index] = embed(fed, sequence.is_short)
        elif current.operation is Operation.RECURRENT:
            read = []
            for group, (kind, table) in enumerate(zip(self._kinds, tables, strict=True)):
                if isinstance(kind, Recurrent):
                    read += self._recur(span, tables, at, store[index])
                    continue
                self.pages[table[entry], span.depth, token] = store[index] + group
                plane = self.pages[table[: entry + 1], span.depth].ravel() - group
                read += attend(kind, plane[: at + 1].tolist())
            store[index] = loop(read, span.depth)
            if span.gate:
                result.gates.append(gate(store[index]))
        elif current.purpose is CodaPurpose.DRAFT and not span.depth:  # of an MTP layer
            guess = self._tokens[sequence.slot, at + 1] = choose(at)
            return Token(guess, 0, 0.0)
        elif current.purpose is not CodaPurpose.CHUNK:
            chosen = self._tokens[sequence.slot, at + 1] = choose(int(store[index]))
            return Token(chosen, span.depth, 0.0)
        elif at + 1 == sequence.prompt_len:
            self.rows[tables[0, entry]] = store[index]
        elif sequence.needs_prompt_logprobs:
            return Token(sequence.tokens[at + 1], span.depth, gate(store[index]))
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

    def __init__(self, world, name, pages, lazy, host_pages, has_disk, settings):
        self.world, self.name, self.settings = world, name, replace(world.settings, **settings)
        groups, max_model_len = CacheGroups(world.kinds), pages * PAGE_TOKENS
        pages = pages * len(groups.paged) + self.settings.state_blocks * groups.state_pages
        self.device = FakeDevice(pages, world.loops, world.kinds, self.settings.max_num_seqs, lazy)
        self.seals = np.zeros(SEALS_PER_PAGE * pages, np.int64)
        self.regions = {"pages": self.device.pages, "rows": self.device.rows, "seals": self.seals}
        self.regions["states"] = self.device.pages
        self.events, self.calls, self.reads = [], deque(), []
        seals = SealAllocator(self.seals)
        context = HandoffContext(
            world.handoff, self._send, self.events.append, lambda: world.now, seals
        )
        self.exporter, self.importer = Exporter(context), Importer(context, self._read)
        limits = loop_limits(self.settings, world.loops, True)
        profile = EngineProfile(
            pages,
            max_model_len,
            limits,
            groups,
            short_context=world.short_context,
            host_pages=host_pages * len(world.kinds),
        )
        self.disk = FakeDisk(world.folder) if has_disk else None
        self.copier = FakeCopier(self.device, self.disk)
        self.scheduler = Scheduler(
            self.settings, profile, self.copier, self, self.disk, clock=lambda: world.now
        )
        # Real time would make runs differ, so each batch takes what is predicted.
        self.scheduler.cost_model.observe = lambda batch, *_: self.scheduler.cost_model.predict(
            batch
        )
        self.kv_cache, self.queues = self.scheduler.kv_cache, self.scheduler.queues
        self.leases, self.preemptions = self.scheduler.leases, self.scheduler.preemptions
        self.engine = Engine(self.scheduler, self.device, self)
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

    def open(self, request, *counts):
        lease = f"{self.name}/{next(self._leases)}"
        self.calls.append((self.importer.open, lease, request, *counts))
        return lease

    def receive(self, lease, pages, row):
        self.calls.append((self.importer.receive, lease, tuple(pages), row))

    def offer(self, lease, pages):
        self.calls.append((self.exporter.offer, lease, tuple(pages)))

    def commit(self, lease, pages, row, stats):
        self.calls.append((self.exporter.commit, lease, tuple(pages), row, stats))

    def load(self, peer, names, pages, *rest):
        lease = f"{self.name}/{next(self._leases)}"
        self.calls.append((self.importer.load, lease, peer, names, tuple(pages), *rest))
        return lease

    def lend(self, lease, pages):
        self.calls.append((self.exporter.lend, lease, tuple(pages)))

    def cancel(self, lease, reason, cause):
        self.calls.append((self.exporter.cancel, lease, reason, cause))
        self.calls.append((self.importer.cancel, lease))

    def _send(self, peer, message):
        self.world.wires[self.name, peer].append(message)
        self.world.sent.append(message)

    def _read(self, peer, region, theirs, ours):
        is_clear = region == "seals" or self.device.pages_to_be_written().isdisjoint(ours)
        assert is_clear, "a read was posted over the device's own work"
        source = (self.world.nodes | self.world.dead)[peer].regions[region]
        self.reads.append(FakeRead(region, source, list(theirs), self.regions[region], list(ours)))
        return self.reads[-1]


class World:
    def __init__(self, loops=2, short_context=0, kinds=DENSE, **settings):
        """`kinds` are those of the cache groups. A node's `pages` are counted for each group."""
        self.short_context, self.kinds = short_context, kinds
        self.loops, self.handoff, self.now = loops, HandoffSettings(), 0.0
        self.settings = StageSettings(**settings)
        self.nodes, self.dead, self.sent = {}, {}, []
        self.folder = {}  # which the nodes that have a disk share
        self.wires, self.outputs = defaultdict(deque), defaultdict(list)

    def add_node(self, name, pages=16, lazy=False, host_pages=0, has_disk=False, **settings):
        self.nodes[name] = Node(self, name, pages, lazy, host_pages, has_disk, settings)
        return self.nodes[name]

    def kill(self, name):
        """Its peers are not told. What they read from it afterwards is garbage."""
        self.dead[name] = node = self.nodes.pop(name)
        for region in node.regions.values():
            region[:] = -2

    def announce_death(self, name):
        for node in self.nodes.values():
            node.exporter.remove_peer(name)
            node.importer.remove_peer(name)

    def deliver(self, sender, receiver, message):
        if node := self.nodes.get(receiver):
            node.exporter.handle(sender, message)
            node.importer.handle(message)

    def turn(self, reads=True):
        """Everything moves on a little, and nothing goes wrong."""
        for node in self.nodes.values():
            node.step()
            node.transfer_thread()
            for read in node.reads if reads else ():
                read.finish()
            while reads and node.copier.run_some():
                pass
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
            or node.leases
            or node.scheduler.sources.is_busy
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
        return expected(request, self.loops, self.settings, self.short_context, self.kinds)

    def expected_tokens(self, request):
        return [token for token, _ in self.expected(request)[1]]

    def assert_right(self, *requests):
        for each in requests:
            outputs = self.outputs[each.id]
            scores = [token.logprob for token in outputs[0].prefill_stats.prompt_logprobs]
            tokens = [(output.token.id, output.token.depth) for output in outputs if output.token]
            right_scores, right_tokens = self.expected(each)
            assert (scores, tokens) == (right_scores, right_tokens[len(each.outputs) :]), "wrong"
