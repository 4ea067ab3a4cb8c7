"""A seeded state machine over arrivals, aborts, transfers, faults and steps.

It drives a prefill and a decode engine, and checks the scheduler's invariants after every move.
"""

import random
from collections import Counter
from dataclasses import replace

import pytest

from stage.api import Finish, Leg, Request, SamplingParams
from stage.scheduler.sequence import RequestStatus, WorkKey
from tests.support.simulation import POISON, VOCAB, World, expected_tokens


class Machine:
    def __init__(self, seed, faults):
        self.random = rng = random.Random(seed)
        self.world = World(loops=rng.choice([1, 2, 4]))
        self.prefill, self.decode = self.nodes = [
            self.world.add_node(
                name,
                pages=rng.randint(6, 14),
                lazy=rng.random() < 0.7,
                max_num_seqs=rng.randint(1, 5),
                max_num_batched_tokens=rng.choice([3, 16, 40]),
            )
            for name in ("prefill", "decode")
        ]
        self.faults = faults
        self.live = {}  # by id: the request and its node
        self.seen = Counter()
        self.prompt_batches_waited = Counter()
        self.moves = {
            self.arrive: 4,
            self.abort: 1,
            self.step: 40,
            self.run_device: 15,
            self.transfer_thread: 15,
            self.deliver: 15,
            self.finish_read: 12,
        }
        if faults:
            self.moves |= {self.pass_time: 0.5, self.fail_read: 0.4, self.garble: 1}

    def run(self, moves):
        for move in self.random.choices(list(self.moves), list(self.moves.values()), k=moves):
            move(self.random.choice(self.nodes))
            self.check()
        # No request waits for ever, and idle means that nothing is held.
        for _ in range(20_000):
            if self.world.is_empty() and not self.live:
                return
            self.world.now += 0.05
            self.world.turn()
            self.check()
        raise AssertionError(f"{list(self.live)} never ended, or something is still held")

    def arrive(self, node):
        rng = self.random
        name = f"r{rng.randrange(10)}"  # so that ids come back while their old work is in flight
        if name in self.live:
            return
        prompt = [rng.randrange(VOCAB) for _ in range(rng.choice([1, 15, 16, 17, 40, 70, 300]))]
        if rng.random() < 0.05:
            prompt[0] = POISON
        params = SamplingParams(rng.choice([1, 2, 5, 20]), stop_token_ids=(0, 1, 2))
        request = Request(name, tuple(prompt), params, priority=rng.choice([0, 0, 0, -1, 1]))
        if rng.random() < 0.7:
            request, node = replace(request, leg=Leg.IMPORT, source="prefill"), self.decode
        self.live[name] = request, node
        node.engine.add(request)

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
        streams = [s for s in node.engine.requests.values() if s.work not in PROMPT_OR_NONE]
        before, had_requests = len(node.device.history), bool(node.engine.requests or node.events)
        node.step()
        for batch in node.device.history[before:]:
            assert had_requests, "the model ran for finished requests"
            chosen = [span.sequence for span in batch.spans]
            assert len(set(chosen)) == len(chosen)
            assert sum(map(len, batch.spans)) <= node.scheduler._token_budget
            for sequence in chosen:
                del self.prompt_batches_waited[sequence]
            if batch.work is WorkKey.PROMPT_ATOMIC:
                self.prompt_batches_waited.update(streams)
                assert all(self.prompt_batches_waited[stream] <= 2 for stream in streams)
        for batch in node.device.history[before:]:
            self.seen[batch.work.name] += 1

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
        """Lose a message, or repeat it later."""
        if wires := [wire for wire in self.world.wires.values() if wire]:
            wire = self.random.choice(wires)
            wire.popleft() if self.random.random() < 0.5 else wire.append(wire[0])

    def check(self):
        for node in self.nodes:
            self.check_accounts(node)
        for name, outputs in list(self.world.outputs.items()):
            assert name in self.live, "an aborted or finished request went on"
            if outputs[-1].finish:
                self.check_result(self.live.pop(name)[0], outputs[-1])
                del self.world.outputs[name]

    def check_accounts(self, node):
        engine, scheduler = node.engine, node.scheduler
        in_flight = [span for batch, _ in engine._in_flight for span in batch.spans]
        sequences = {*engine.requests.values(), *engine.leases.values()}
        sequences |= {span.sequence for span in in_flight}

        queued = [(sequence, work) for work, line in scheduler.queues.items() for sequence in line]
        assert Counter(queued) == Counter((s, s.work) for s in sequences if s.work)
        assert all(sequence.status is RequestStatus.ACTIVE for sequence, _ in queued)

        pages = [page for sequence in sequences for page in sequence.pages]
        slots = [sequence.slot for sequence in sequences if sequence.slot is not None]
        for held, allocator in ((pages, scheduler.pages), (slots, scheduler.slots)):
            assert len(held) == len(set(held)) == allocator.used == allocator.total - allocator.free
        assert all(span.sequence.pages and span.sequence.slot == span.slot for span in in_flight)

        leased = {page for sequence in engine.leases.values() for page in sequence.pages}
        assert all(leased.issuperset(read.ours) for read in node.reads if not read.done)

    def check_result(self, request, last):
        tokens, expected = self.world.tokens(request.id), expected_tokens(request, self.world.loops)
        size = len(request.prompt) + request.params.max_tokens
        self.seen[last.finish] += 1
        if last.finish is Finish.ERROR:
            assert not tokens
            assert request.prompt[0] == POISON or "never fit" in last.error
            assert request.prompt[0] == POISON or size > 6 * 16
        elif last.finish is Finish.HANDOFF_FAILED:
            assert not tokens
            assert self.faults or size > self.prefill.scheduler.pages.total * 16
        else:
            assert tokens == expected
            assert (last.finish is Finish.STOP) == (tokens[-1] in request.params.stop_token_ids)


PROMPT_OR_NONE = (None, WorkKey.PROMPT_ATOMIC)


@pytest.mark.parametrize("faults", [False, True], ids=["healthy", "faulty"])
def test_invariants_hold_in_any_order_of_events(faults):
    seen = Counter()
    for seed in range(40):
        machine = Machine(seed, faults)
        try:
            machine.run(moves=2000)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen += machine.seen
    reached = [
        *(f"abort while {s}" for s in ("WAITING", "RECEIVING", "ACTIVE")),
        *WorkKey.__members__,
    ]
    assert all(seen[case] >= 5 for case in [*reached, Finish.STOP, Finish.LENGTH, Finish.ERROR])
    assert not faults or seen[Finish.HANDOFF_FAILED] >= 50
