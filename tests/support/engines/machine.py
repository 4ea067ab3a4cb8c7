"""A seeded state machine over arrivals, aborts, transfers, faults and steps.

It drives a prefill and a decode engine, and after every move checks these invariants:

1. A request has at most one pending work, and only while it is active.
2. Every page is free, cached or held, and idle means that nothing is held. Slots likewise.
3. Streams wait for a bounded number of prompt batches, and no request waits for ever.
4. A request in a batch is not evicted.
5. A late result never advances an aborted request, or a new one with the same id.
6. A request that the connector holds back hides no other runnable work.
7. Work with no progress and nothing in flight is an error, not a spin.
8. Finished requests call no model, and the last one is cleaned up with no further traffic.
9. All that has arrived is read before a step, and shares a batch as far as it fits.
10. What can never fit is refused before it is queued, and batches keep to their budget.
11. A request that fails fails alone: all others get the right tokens, depths and scores.
"""

import random
from collections import Counter
from dataclasses import replace

from stage.api import PAGE_TOKENS, FinishReason, Phase, Request, SamplingParams
from stage.scheduler.sequence import RequestStatus, WorkKey
from tests.support.engines.simulation import POISON, VOCAB, AnyTokens, World

CHUNK_STARTS = {WorkKey.PROMPT_ATOMIC, WorkKey.PROMPT_PRELUDE}
CHUNK_LOOPS = {WorkKey.PROMPT_ATOMIC, WorkKey.PROMPT_RECURRENT}
STREAMING = set(WorkKey) - CHUNK_STARTS - CHUNK_LOOPS


class Machine:
    def __init__(self, seed, policy, faults, short_context=0):
        self.random = rng = random.Random(seed)
        loops = rng.choice([1, 2, 4, 4])
        mode = (
            rng.choice(["gate", "gate", "delayed", "convergence", "random_lookahead", "trace"])
            if loops > 1
            else "gate"
        )
        self.world = World(
            loops,
            short_context,
            policy=policy,
            exit_mode=mode,
            exit_trace=(2, 1, loops, loops, loops - 1) if mode == "trace" else (),
            speculate=rng.choice([0, 1, 3]) if mode != "trace" else 0,
            proposer=rng.choice(["auto", "lookup"]),
        )
        self.prefill, self.decode = self.nodes = [
            self.world.add_node(
                name,
                pages=rng.randint(6, 10),
                lazy=rng.random() < 0.7,
                max_num_seqs=rng.randint(1, 6),
                max_num_batched_tokens=rng.choice([3, 16, 40]),
                max_prompt_batches=rng.choice([1, 1, 2]),
                enable_prefix_caching=rng.random() < 0.8,
                page_growth=rng.choice(["incremental"] * 3 + ["reserved"]),
                swap_space=rng.choice([0, 0.4, 2]),
                watermark=rng.choice([0, 0, 0.1]),
                max_bypass=rng.choice([0, 2]),
                max_scan=rng.choice([2, 32]),
                gap_target=rng.choice([None, None, 2]),
            )
            for name in ("prefill", "decode")
        ]
        self.faults = faults
        self.texts = [[rng.randrange(VOCAB) for _ in range(300)] for _ in range(3)]
        self.live = {}  # by id: the request and its node
        self.seen, self.delayed = Counter(), []
        self.cached = {node: set() for node in self.nodes}  # as the router would know it
        self.waited = Counter()  # by stream: prompt batches since it last ran
        self.moves = {
            self.arrive: 4,
            self.abort: 0.5,
            self.step: 60,
            self.run_device: 15,
            self.transfer_thread: 15,
            self.deliver: 15,
            self.finish_read: 12,
        }
        if faults:
            self.moves |= {self.pass_time: 0.5, self.fail_read: 0.4, self.garble: 1}
            self.moves |= {self.release: 0.7}

    def run(self, moves):
        for move in self.random.choices(list(self.moves), list(self.moves.values()), k=moves):
            move(self.random.choice(self.nodes))
            self.check()
        for _ in range(10_000):
            if self.world.is_empty() and not self.live:
                break
            self.world.now += 0.05
            self.world.turn()
            self.check()
        assert not self.live, "invariant 3"
        assert self.world.is_empty(), "invariant 8"
        for node in self.nodes:
            self.seen.update(node.kv_cache.preemptions)
            speculation = node.scheduler.speculator
            self.seen.update(
                right=speculation.accepted, wrong=speculation.drafted - speculation.accepted
            )

    # Moves.

    def arrive(self, node):
        rng, loops = self.random, self.world.loops
        name = f"r{rng.randrange(10)}"  # so that ids come back while their old work is in flight
        if name in self.live:
            return
        prompt = rng.choice(self.texts)[: rng.choice([1, 14, 15, 16, 17, 30, 32, 45, 70, 300])]
        if rng.random() < 0.05:
            prompt[0] = POISON
        params = SamplingParams(
            rng.choice([0, 1, 2, 5, 20, 25]),
            seed=rng.randrange(9),
            stop_token_ids=(0,),
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        if rng.random() < 0.6:
            most = rng.choice([loops, rng.randint(1, loops)])
            threshold = 1 if self.world.settings.exit_mode == "trace" else rng.uniform(0.2, 0.7)
            params = replace(
                params, min_loops=rng.randint(1, most), max_loops=most, exit_threshold=threshold
            )
        if rng.random() < 0.25:
            params = replace(params, exit_from=rng.randrange(len(prompt)))
        request = Request(name, tuple(prompt), params, priority=rng.choice([0, 0, 0, 0, -1, 1]))
        if rng.random() < 0.3 and prompt[0] != POISON:
            request = self.resumed(request)
        if rng.random() < 0.7:
            request, node = replace(request, phase=Phase.IMPORT, source="prefill"), self.decode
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

    def abort(self, node):
        mine = [name for name, (_, owner) in self.live.items() if owner is node]
        if running := [name for name in mine if name in node.engine.requests]:
            name = self.random.choice(running)
            self.seen[f"abort while {node.engine.requests[name].status.name}"] += 1
            node.engine.abort(name)
            node.engine.abort(name)
            del self.live[name]
            self.world.outputs.pop(name, None)

    def step(self, node):
        streams = [s for s in node.engine.requests.values() if s.work in STREAMING]
        finished = {s for s in self.sequences(node) if s.status is RequestStatus.FINISHED}
        node.device.history.clear()
        node.step()  # which itself raises if invariant 7 is broken
        assert not node.events, "invariant 9"
        for batch in node.device.history:
            assert batch.sequences.isdisjoint(finished), "invariant 8"
            self.check_batch(node, batch, streams)
        if node.engine.idle:
            head = node.admission.waiting.first()
            assert not (head and node.admission.fits(head)), "invariant 6"
            waiting = [s for s in node.engine.requests.values() if s.lease is None]
            holds_nothing = not node.kv_cache.pool.num_used
            assert not (node.scheduler.queues.running or (waiting and holds_nothing)), "invariant 6"

    def run_device(self, node):
        node.device.run_one()

    def transfer_thread(self, node):
        node.transfer_thread()

    def deliver(self, node):
        peer = self.decode if node is self.prefill else self.prefill
        if wire := self.world.wires[peer.name, node.name]:
            self.world.deliver(peer.name, node.name, wire.popleft())

    def finish_read(self, _, error=None):
        if reads := [read for read in self.decode.reads if not read.done]:
            self.random.choice(reads).finish(error)

    def fail_read(self, node):
        self.finish_read(node, "injected")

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
        in_flight = {s for batch, *_ in node.engine._in_flight for s in batch.sequences}
        return {*node.engine.requests.values(), *node.engine.leases.values(), *in_flight}

    def check(self):
        for node in self.nodes:
            self.check_accounts(node)
        for name, outputs in list(self.world.outputs.items()):
            assert name in self.live, "invariant 5"
            if outputs[-1].finish_reason:
                self.check_result(self.live.pop(name)[0], outputs)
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
        has_room = rows[0] < budget - budget // 2 and not settings.gap_target
        if CHUNK_STARTS.intersection(batch.works) and has_room:
            assert node.scheduler.queues[batch.works[0]].keys() <= batch.sequences, "invariant 9"

        # A policy that runs chunks whole takes further batches only for a chunk's gates.
        is_whole = settings.policy.endswith("refill")
        if (WorkKey.PROMPT_ATOMIC if is_whole else WorkKey.PROMPT_RECURRENT) in batch.works:
            self.waited.update(streams)
        for stream in streams:
            # In one round, a queue gives at least one sequence its turn.
            rounds = settings.max_num_seqs if budget < 16 or settings.speculate else 1
            # A stream between tokens may wait for a whole token of the others.
            between = stream.work is WorkKey.DECODE_PRELUDE
            splits = self.world.loops + 1 if between else 1
            if stream in batch.sequences or stream.work not in STREAMING:
                del self.waited[stream]
            assert self.waited[stream] <= settings.max_prompt_batches * splits * rounds, (
                "invariant 3"
            )

    def check_accounts(self, node):
        sequences, pool = self.sequences(node), node.kv_cache.pool
        queued = [(s, work) for work, line in node.scheduler.queues.items() for s in line]
        assert Counter(queued) == Counter((s, s.work) for s in sequences if s.work), "invariant 1"
        assert all(s.status is RequestStatus.ACTIVE for s, _ in queued), "invariant 1"

        for batch, *_ in node.engine._in_flight:
            for sequence in batch.sequences:
                assert sequence.status is not RequestStatus.WAITING, "invariant 4"
                assert sequence.page_table and sequence.slot is not None, "invariant 5"

        holders = Counter(page for sequence in sequences for page in sequence.page_table)
        private = [
            page
            for sequence in sequences
            for page in sequence.page_table[sequence.num_cached_pages :]
        ]
        slots = [sequence.slot for sequence in sequences if sequence.slot is not None]
        assert holders == pool._ref_counts and pool.num_used + pool.num_free == pool.total, (
            "invariant 2"
        )
        assert all(holders[page] == 1 and page not in pool._hash_of for page in private), (
            "invariant 2"
        )
        self.cached[node] ^= pool.take_cache_events().keys()
        assert self.cached[node] == pool._page_of.keys(), "invariant 2"
        assert len(slots) == len(set(slots)) == node.kv_cache.slots.num_used, "invariant 2"
        in_host = sum(pages for _, pages in node.kv_cache.swapped.values())
        assert in_host <= node.settings.swap_space * pool.total, "invariant 2"

        leased = {page for sequence in node.engine.leases.values() for page in sequence.page_table}
        for read in node.reads:
            assert read.done or leased.issuperset(read.ours), "invariant 2"
        for sequence in node.admission.waiting.front(100):
            assert sequence.max_kv_len <= pool.total * PAGE_TOKENS, "invariant 10"
            assert sequence.times_bypassed <= node.settings.max_bypass, "invariant 3"

    def check_result(self, request, outputs):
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
            self.seen["cache hit"] += outputs[0].prefill_stats.cached_tokens > 0
