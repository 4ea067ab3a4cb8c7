"""A seeded state machine over arrivals, aborts, transfers, loads, faults and steps.

It drives two prefill and two decode engines, and after every move checks these invariants:

1. A request is in exactly one queue, and has work only while it runs.
2. Every page is free, cached or held, and idle means that nothing is held. Slots likewise.
3. Streams wait for a bounded number of prompt batches, and no request waits for ever.
4. A request in a batch is not evicted.
5. A late result never advances an aborted request, or a new one with the same id.
6. A request that the connector holds back hides no other runnable work.
7. Work with no progress and nothing in flight is an error, not a spin.
8. Finished requests call no model, and the last one is cleaned up with no further traffic.
9. All that has arrived is read before a step, and one tenant's shares a batch as far as it fits.
10. What can never fit is refused before it is queued, and batches keep to their budget.
11. A request that fails fails alone: all others get the right tokens, depths and scores.
12. A sequence holds no page that it has left behind, and nothing from before a reset is cached.
13. No pass writes to a snapshot.
"""

import random
from collections import Counter, defaultdict
from dataclasses import replace

from stage.api import (
    PAGE_TOKENS,
    FinishReason,
    Holder,
    Namespace,
    Phase,
    Request,
    SamplingParams,
    prefix_hashes,
    snapshot_name,
)
from stage.cache.kinds import Full, Recurrent, Window
from stage.cache.page_tables import NO_PAGE
from stage.scheduler.sequence import Wait, WorkKey
from tests.support.engines.simulation import DENSE, POISON, VOCAB, AnyTokens, World, attend

CHUNK_STARTS = {WorkKey.PROMPT_ATOMIC, WorkKey.PROMPT_PRELUDE}
CHUNK_LOOPS = {WorkKey.PROMPT_ATOMIC, WorkKey.PROMPT_RECURRENT}
STREAMING = set(WorkKey) - CHUNK_STARTS - CHUNK_LOOPS
BEFORE_RUNNING = {Wait.OFFER, Wait.LOOKUP, Wait.ADMISSION, Wait.READS}
LAYOUTS = DENSE, DENSE, (Window(20),), (Full(), Window(5)), (Full(), Window(32), Window(32))


class MostlyRightDrafts:
    """This proposer knows the reply, so that rounds keep none, some or all of their drafts."""

    def __init__(self, world, rng):
        self._world, self._random, self._texts = world, rng, {}

    def plan(self, sequences, streams, others):
        return [self._random.randint(0, self._world.settings.speculate) for _ in sequences]

    def propose(self, sequences):
        for each in sequences:
            if each not in self._texts:
                reply = self._world.expected_tokens(each.request)
                self._texts[each] = [*each.request.prompt, *reply, *[1] * 9]
            right = self._texts[each][each.num_computed + 1 :][: each.num_drafts]
            each.drafts[:] = [token ^ (self._random.random() < 0.2) for token in right]
        return []

    def observe(self, drafted, accepted):
        pass


class Machine:
    def __init__(self, seed, policy, faults, short_context=0, kinds=None, is_talk=False, tenants=1):
        """With `is_talk`, few requests run at once, and most of them continue a conversation."""
        self.tenants = tenants
        self.random, self.is_talk = (rng := random.Random(seed)), is_talk
        self.is_hybrid = bool(kinds) and isinstance(kinds[-1], Recurrent)
        loops = 1 if self.is_hybrid else rng.choice([1, 2, 4, 4])
        mode = (
            rng.choice(["gate", "gate", "delayed", "convergence", "random_lookahead", "trace"])
            if loops > 1
            else "gate"
        )
        self.world = World(
            loops,
            short_context,
            kinds or rng.choice(LAYOUTS),
            policy=policy,
            exit_mode=mode,
            exit_trace=(2, 1, loops, loops, loops - 1) if mode == "trace" else (),
            speculate=rng.choice([0, 1, 3]) if mode != "trace" else 0,
            proposer=rng.choice(["auto", "mtp" if self.is_hybrid else "lookup"]),
        )
        self.nodes = [self.new_node(n) for n in ("prefill 0", "prefill 1", "decode 0", "decode 1")]
        self.epoch = 0
        self.faults = faults
        self.texts = [[rng.randrange(VOCAB) for _ in range(300)] for _ in range(3)]
        self.live = {}  # by id: the request and its node
        self.seen, self.delayed = Counter(), []
        self.cached = defaultdict(set)  # by node, as the router would know it
        self.hashes = defaultdict(set)  # by epoch: all that may be cached in it
        self.conversations = []  # each prompt, its reply, and the node that made that
        self.reply_starts = {}  # by id: where the last reply begins in the prompt
        self.waited = Counter()  # by stream: prompt batches since it last ran
        self.moves = {
            self.arrive: 5,
            self.reset: 0.02 if is_talk else 0.2,
            self.abort: 0.5,
            self.step: 60,
            self.run_device: 15,
            self.transfer_thread: 15,
            self.deliver: 15,
            self.finish_read: 12,
            self.copy: 20,
        }
        if faults:
            self.moves |= {self.pass_time: 0.5, self.fail_read: 0.4, self.garble: 1}
            self.moves |= {self.release: 0.7, self.kill: 0.3 if is_talk else 0.05}
            self.moves |= {self.fail_copy: 1, self.lose_entry: 0.5, self.hang_disk: 0.2}

    def new_node(self, name):
        rng = self.random
        node = self.world.add_node(
            name,
            pages=rng.randint(6, 10),
            lazy=rng.random() < 0.7,
            host_pages=rng.choice([0, 3, 20, 60] if self.is_talk else [0, 0, 3, 20]),
            has_disk=rng.random() < 0.4,
            always_load=rng.random() < 0.7,
            max_num_seqs=rng.randint(1, 6),
            max_num_batched_tokens=rng.choice([3, 16, 40]),
            max_prompt_batches=rng.choice([1, 1, 2]),
            enable_prefix_caching=rng.random() < 0.8 or self.is_talk,
            page_growth=rng.choice(["incremental"] * 3 + ["reserved"]),
            swap_space=rng.choice([0, 0.4, 2]),
            watermark=rng.choice([0, 0, 0.1]),
            max_bypass=rng.choice([0, 2]),
            max_scan=rng.choice([2, 32]),
            gap_target=rng.choice([None, None, 2]),
        )
        settings = self.world.settings
        if self.is_hybrid and settings.speculate and settings.proposer == "auto":
            node.scheduler.speculator.proposer = MostlyRightDrafts(self.world, rng)
        return node

    def run(self, moves):
        for move in self.random.choices(list(self.moves), list(self.moves.values()), k=moves):
            move(node := self.random.choice(self.nodes))
            if move in (self.step, self.abort):  # only these move requests on, or free pages
                self.check(node)
        for turn in range(10_000):
            if self.world.is_empty() and not self.live:
                break
            self.world.now += 0.05
            self.world.turn()
            self.check(self.nodes[turn % len(self.nodes)])
        assert not self.live, "invariant 3"
        assert self.world.is_empty(), "invariant 8"
        for node in self.nodes:
            self.seen.update(node.preemptions)
            speculation = node.scheduler.speculator
            self.seen.update(
                right=speculation.accepted, wrong=speculation.drafted - speculation.accepted
            )

    # Moves.

    def arrive(self, node):
        rng, loops = self.random, self.world.loops
        name = f"r{rng.randrange(20)}"  # so that ids come back while their old work is in flight
        if name in self.live or (self.is_talk and len(self.live) >= 5):
            return
        prompt = rng.choice(self.texts)[: rng.choice([1, 14, 15, 16, 17, 30, 32, 45, 70, 300])]
        holder = rng.choice(self.nodes).name
        self.reply_starts.pop(name, None)
        if self.conversations and rng.random() < (0.8 if self.is_talk else 0.2):
            before, reply, holder = rng.choice(self.conversations[-6:])
            self.reply_starts[name] = len(before)
            prompt = [*before, *reply, *rng.choice(self.texts)[: rng.choice([1, 5, 20])]][:70]
            prompt[rng.randrange(1, len(prompt))] *= rng.random() < 0.9  # a word may have changed
        if rng.random() < 0.05:
            prompt[0] = POISON
        params = SamplingParams(
            rng.choice([0, 1, 2, 5, 20, 25]),
            seed=rng.randrange(9),
            stop_token_ids=(0,),
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        if rng.random() < (0.2 if self.is_talk else 0.6):
            most = rng.choice([loops, rng.randint(1, loops)])
            threshold = 1 if self.world.settings.exit_mode == "trace" else rng.uniform(0.2, 0.7)
            params = replace(
                params, min_loops=rng.randint(1, most), max_loops=most, exit_threshold=threshold
            )
        if rng.random() < 0.25:
            params = replace(params, exit_from=rng.randrange(len(prompt)))
        priority, namespace = rng.choice([0, 0, 0, -1, 1, 1]), Namespace(epoch=self.epoch)
        request = Request(name, tuple(prompt), params, priority, namespace=namespace)
        if self.tenants > 1:
            tenant, own = int(rng.random() ** 2 * self.tenants), priority - rng.randrange(2)
            request = replace(request, tenant=str(tenant), weight=0.5**tenant, own_priority=own)
        if self.is_hybrid:
            request = replace(request, generation_prompt_len=rng.choice([0, 0, 3]))
        if rng.random() < 0.3 and prompt[0] != POISON:
            request = self.resumed(request)
        if rng.random() < 0.7:
            source, node = rng.choice(self.nodes[:2]).name, rng.choice(self.nodes[2:])
            request = replace(request, phase=Phase.IMPORT, source=source)
            request = replace(request, source_keeps=rng.random() < 0.5)
        if holder != (request.source or node.name) and rng.random() < 0.7:
            pages = rng.choice([1, 2, 3, 4, 9])
            request = replace(request, holder=Holder(holder, pages, snapshot=pages))
        text = [*prompt, *self.world.expected_tokens(request)] if len(prompt) < 300 else []
        for is_short in (False, True):
            root = replace(namespace, is_short=is_short).root
            self.hashes[self.epoch].update(hashes := prefix_hashes(text, root))
            self.hashes[self.epoch].update(map(snapshot_name, hashes))
        self.live[name] = request, node
        node.engine.add(request, AnyTokens() if params.seed % 3 == 0 else None)

    def resumed(self, request):
        """As if an earlier attempt had made some of its outputs."""
        _, right = self.world.expected(request)
        if len(right) < 2:
            return request
        self.seen["resumed"] += 1
        outputs, depths = zip(*right[: self.random.randrange(1, len(right))], strict=True)
        params = replace(request.params, prompt_logprobs=None)
        return replace(request, params=params, is_resumed=True, outputs=outputs, depths=depths)

    def reset(self, node):
        """The other nodes learn of it from the requests that they are sent."""
        self.epoch += 1
        node.scheduler.reset_prefix_cache(self.epoch)

    def abort(self, node):
        mine = [name for name, (_, owner) in self.live.items() if owner is node]
        if running := [name for name in mine if name in node.engine.requests]:
            name = self.random.choice(running)
            self.seen["abort", node.engine.requests[name].blocked_on] += 1
            node.engine.abort(name)
            node.engine.abort(name)
            del self.live[name]
            self.world.outputs.pop(name, None)

    def step(self, node):
        streams = [s for s in node.engine.requests.values() if s.state in STREAMING]
        finished = {s.view for s in self.sequences(node) if s.state is None}
        node.device.history.clear()
        node.step()  # which itself raises if invariant 7 is broken
        assert not node.events, "invariant 9"
        for batch in node.device.history:
            assert batch.sequences.isdisjoint(finished), "invariant 8"
            self.check_batch(node, batch, streams)
        self.seen.update(s.blocked_on for s in node.engine.requests.values())
        self.seen["a load was given up"] += any(
            not e.sequence for e in node.scheduler.loads.values()
        )
        if node.engine.idle:
            for first in node.scheduler.shares.in_order(node.queues.waiting)[:1]:
                is_import = first in node.leases.of and not first.is_export
                plan = node.kv_cache.plan_import if is_import else node.kv_cache.plan
                fits = node.kv_cache.fits(plan(first))
                may_wait = (first.is_export and node.kv_cache.pool.num_used) or node.scheduler.loads
                assert may_wait or not (fits and node.kv_cache.slots.num_free), "invariant 6"
            assert not node.queues.running, "invariant 6"

    def run_device(self, node):
        node.device.run_one()

    def transfer_thread(self, node):
        node.transfer_thread()

    def deliver(self, node):
        wires = self.world.wires
        if peers := [peer for (peer, to), wire in wires.items() if wire and to == node.name]:
            peer = self.random.choice(peers)
            self.world.deliver(peer, node.name, wires[peer, node.name].popleft())

    def finish_read(self, _, error=None):
        if reads := [read for node in self.nodes for read in node.reads if not read.done]:
            self.random.choice(reads).finish(error)

    def fail_read(self, node):
        self.finish_read(node, "injected")

    def copy(self, node):
        node.copier.run_some(self.random.choice)

    def fail_copy(self, node):
        node.copier.run_some(self.random.choice, fails=True)

    def lose_entry(self, _):
        if folder := self.world.folder:
            del folder[self.random.choice(list(folder))]

    def hang_disk(self, node):
        if node.disk:
            node.disk.is_hung = not node.disk.is_hung

    def kill(self, node):
        """Replace a node. Its peers may learn of that only from their timeouts."""
        holders = (each.request.holder for n in self.nodes for each in n.scheduler.loads.waiting)
        self.seen["killed while it lends"] += any(h and h.worker == node.name for h in holders)
        self.world.kill(node.name)
        self.nodes[self.nodes.index(node)] = self.new_node(f"{node.name}'")
        if self.random.random() < 0.7:
            self.world.announce_death(node.name)
        for name in [name for name, (_, owner) in self.live.items() if owner is node]:
            del self.live[name]
            self.world.outputs.pop(name, None)

    def pass_time(self, _):
        self.world.now += self.random.choice([1, 11])

    def garble(self, _):
        """Have a message come never, twice, or late."""
        if wires := [wire for wire in self.world.wires.values() if wire]:
            wire = self.random.choice(wires)
            fate = self.random.choice(["never", "twice", "late"])
            self.seen[fate] += 1
            message = wire[0] if fate == "twice" else wire.popleft()
            if fate != "never":
                self.delayed.append((wire, message))

    def release(self, _):
        if self.delayed:
            wire, message = self.delayed.pop(self.random.randrange(len(self.delayed)))
            wire.append(message)

    # Checks.

    def sequences(self, node):
        by_slot = node.scheduler._by_slot
        in_flight = (
            by_slot[s.slot] for batch, *_ in node.engine._in_flight for s in batch.sequences
        )
        return {*node.engine.requests.values(), *in_flight}

    def check(self, node):
        self.check_accounts(node)
        for name, outputs in list(self.world.outputs.items()):
            assert name in self.live, "invariant 5"
            if outputs[-1].finish_reason:
                self.check_result(*self.live.pop(name), outputs)
                del self.world.outputs[name]

    def check_batch(self, node, batch, streams):
        self.seen[batch.works] += 1
        settings, budget = node.settings, node.settings.token_budget
        rows = [sum(span.stop - span.start for span in each.spans) for each in batch.passes]
        spans = batch.passes[0].spans
        self.seen["chunk with a gate"] += any(s.gate and s.offset is not None for s in spans)
        if batch.works == (WorkKey.DECODE_CODA,) and rows[0] > len(spans):
            rounds = (s.sequence for s in spans if s.stop - s.start > 1)
            self.seen["round with a grammar"] += any(each.grammar for each in rounds)
        assert max(rows) <= budget, "invariant 10"
        # Beyond 16 rows, a long prompt may be left out for the sake of shorter ones.
        has_room = rows[0] < min(16, budget - budget // 2) and not settings.gap_target
        if CHUNK_STARTS.intersection(batch.works) and has_room and self.tenants == 1:
            assert {s.view for s in node.queues[batch.works[0]]} <= batch.sequences, "invariant 9"

        # A policy that runs chunks whole takes further batches only for a chunk's gates.
        is_whole = settings.policy.endswith("refill")
        if (WorkKey.PROMPT_ATOMIC if is_whole else WorkKey.PROMPT_RECURRENT) in batch.works:
            self.waited.update(streams)
        for stream in streams:
            # In one round, a queue gives at least one sequence its turn.
            rounds = (
                settings.max_num_seqs
                if budget < 16 or settings.speculate or self.tenants > 1
                else 1
            )
            # A stream between tokens may wait for a whole token of the others.
            between = stream.state is WorkKey.DECODE_PRELUDE
            splits = self.world.loops + 1 if between else 1
            if stream.view in batch.sequences or stream.state not in STREAMING:
                del self.waited[stream]
            assert self.waited[stream] <= settings.max_prompt_batches * splits * rounds, (
                "invariant 3"
            )

    def check_accounts(self, node):
        sequences, pool, queues = self.sequences(node), node.kv_cache.pool, node.queues
        queued = [(s, state) for state, line in queues.items() for s in line]
        assert Counter(queued) == Counter((s, s.state) for s in sequences if s.state), "invariant 1"
        assert all((s in queues.running) != (state in BEFORE_RUNNING) for s, state in queued), (
            "invariant 1"
        )
        assert queues.waiting == sorted(queues[Wait.ADMISSION], key=lambda s: s.sort_key)

        for batch, *_ in node.engine._in_flight:
            for view in batch.sequences:
                sequence = node.scheduler._by_slot[view.slot]
                assert sequence.state not in BEFORE_RUNNING, "invariant 4"
                assert sequence.view is view and sequence.slot is not None, "invariant 5"

        holders = Counter(page for sequence in sequences for page in sequence.page_tables.pages)
        sources = node.scheduler.sources
        transfers = *node.leases.values(), *sources.loads.values(), *sources.stores.values()
        pinned = Counter(page for each in transfers for page in each.pinned)
        assert holders + pinned == pool._ref_counts, "invariant 2"
        assert pool.num_used + pool.num_free == pool.total, "invariant 2"
        for sequence in (s for s in sequences if s.state not in (None, Wait.READS)):
            tables, first = sequence.page_tables, sequence.num_computed // PAGE_TOKENS
            unwritten = tables.cells(range(first, max(map(len, tables.by_group)))).values()
            assert all(holders[p] == 1 and p not in pool._name_of for p in unwritten), "invariant 2"
            self.check_left_behind(sequence)
        assert pool._name_of.keys().isdisjoint(self.states_to_be_written(node)), "invariant 13"
        slots = [sequence.slot for sequence in sequences if sequence.slot is not None]
        assert len(slots) == len(set(slots)) == node.kv_cache.slots.num_used, "invariant 2"
        in_host = sum(map(len, node.kv_cache.swapped.values()))
        assert in_host <= node.settings.swap_space * pool.total, "invariant 2"
        for read in (read for read in node.reads if read.region != "seals"):
            assert read.done or pinned.keys() >= set(read.ours), "invariant 2"
        for copy, _ in node.copier.open.values():
            assert pinned.keys() >= set(copy.pages), "invariant 2"
        assert sources.stores or sources.loads or not sources.host_pool.num_used, "invariant 2"

        self.cached[node] ^= (events := pool.take_cache_events()).keys()
        assert self.cached[node] == set(pool.announced), "invariant 2"
        if any(events.values()):
            assert self.cached[node] <= self.hashes[node.kv_cache.epoch], "invariant 12"
        for sequence in queues.waiting:
            assert sequence.max_kv_len <= pool.total * PAGE_TOKENS, "invariant 10"
            assert sequence.times_bypassed <= node.settings.max_bypass, "invariant 3"

    def states_to_be_written(self, node):
        for ticket in node.device.queue if self.is_hybrid else ():
            for span in (span for each in ticket.batch.passes for span in each.spans):
                for block in span.blocks[1:]:
                    yield from node.device._block(ticket.tables[span.sequence.slot], block)

    def check_left_behind(self, sequence):
        """Pages are freed once in 16 tokens, when results are collected."""
        if sequence.num_tickets or sequence.slot is None:
            return
        oldest = max(0, min(sequence.num_computed, len(sequence.tokens) - 1) - PAGE_TOKENS)
        paged = self.world.kinds[: len(self.world.kinds) - self.is_hybrid]
        for kind, table in zip(paged, sequence.page_tables.by_group, strict=False):
            used = {at // PAGE_TOKENS for at in attend(kind, range(oldest + 1))}
            held = {at for at, page in enumerate(table[: oldest // PAGE_TOKENS]) if page != NO_PAGE}
            assert held <= used, "invariant 12"
            self.seen["freed behind a window"] += NO_PAGE in table

    def check_result(self, request, node, outputs):
        last, is_poisoned = outputs[-1], request.prompt[0] == POISON
        self.seen[last.finish_reason] += 1
        if last.finish_reason is FinishReason.ERROR:
            assert is_poisoned or len(request.prompt) == 300, "invariant 11"
        elif last.finish_reason is FinishReason.HANDOFF_FAILED:
            assert self.faults, "invariant 11"
        else:
            self.world.assert_right(request)
            stopped = last.token and last.token.id in request.params.stop_token_ids
            assert last.finish_reason is (FinishReason.STOP if stopped else FinishReason.LENGTH)
            known = len(request.prompt) + len(request.outputs)
            self.seen["outgrew"] += known <= self.world.short_context < known + len(outputs) - 1
            stats = outputs[0].prefill_stats
            self.seen["cache hit"] += stats.cached_tokens > 0
            self.seen["reply in the hit"] += stats.cached_tokens > self.reply_starts.get(
                request.id, 300
            )
            self.seen.update(f"from {of}" for of, n in stats.loaded_tokens._asdict().items() if n)
            assert sum(stats.loaded_tokens) <= stats.cached_tokens
            if request.prompt[0] != POISON:
                reply = self.world.expected_tokens(request)
                self.conversations.append((request.prompt, reply, node.name))
