"""The scheduler's invariants hold under every policy, and the checks notice when one does not."""

from collections import Counter

import pytest

from stage.api import FinishReason
from stage.engine import Engine
from stage.scheduler import policy
from stage.scheduler.kv_cache_manager import KVCacheManager
from stage.scheduler.preemption import Preemptor
from stage.scheduler.queues import WorkQueues
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sequence import WorkKey
from tests.support.engines.machine import Machine

pytestmark = pytest.mark.slow


def explore(name, seeds=40):
    seen = Counter()
    for seed in range(seeds):
        short_context = (0, 17, 0, 32)[seed % 4]  # past which LongRoPE changes its factors
        machine = Machine(f"{name} {seed}", name, seed % 3 == 2, short_context)
        try:
            machine.run(moves=2000)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen += machine.seen
    return seen


@pytest.mark.parametrize("name", policy.POLICIES)
def test_invariants_hold_in_any_order_of_events(name):
    seen = explore(name)
    aborts = [f"abort while {status}" for status in ("WAITING", "RECEIVING", "ACTIVE")]
    endings = set(FinishReason) - {FinishReason.ABORT}  # an abort has no output
    faults = ["never", "twice", "late", "resumed"]
    for case in [*aborts, *faults, *endings, "copy", "replay", "right", "wrong", "cache hit"]:
        assert seen[case] >= 3, f"the run hardly reached: {case}"
    assert min(seen["round with a grammar"], seen["chunk with a gate"], seen["outgrew"]) >= 3
    assert bool(seen[WorkKey.DECODE_RECURRENT, WorkKey.PROMPT_RECURRENT]) == (name == "mixed")


def queue_twice(patch):
    def move(self, sequence, work):
        if (sequence.work, work) == (WorkKey.DECODE_CODA, WorkKey.DECODE_PRELUDE):
            sequence.work = None  # and so it stays in its old queue too
        original(self, sequence, work)

    original = WorkQueues.move
    patch.setattr(WorkQueues, "move", move)


def leak_slots(patch):
    patch.setattr(
        KVCacheManager, "_free_slot", lambda self, sequence: setattr(sequence, "slot", None)
    )


def let_prompts_run_on(patch):
    def greedy(self):
        yield from [policy.CHUNK] * 50
        yield from policy.Policy.refill(self)

    patch.setitem(policy.POLICIES, "refill", (greedy, WorkKey.PROMPT_ATOMIC))


def preempt_with_batches_in_flight(patch):
    def preempt(self):
        for victim in [s for s in self.queues.running if s.num_tickets and not s.lease][:1]:
            self.admission.remove(victim)
            self.admission.enqueue(victim)
        return False

    patch.setattr(Preemptor, "must_preempt", preempt)


def free_under_the_device(patch):
    def finish(self, sequence):
        tickets, sequence.num_tickets = sequence.num_tickets, 0
        original(self, sequence)
        sequence.num_tickets = tickets

    original = Scheduler.finish
    patch.setattr(Scheduler, "finish", finish)


def wait_for_offers(patch):
    def admit(self):
        if not any(
            sequence.awaits_import and not sequence.page_table for sequence in self.leases.values()
        ):
            original(self)

    original = Engine._admit
    patch.setattr(Engine, "_admit", admit)


@pytest.mark.parametrize(
    ("invariant", "sabotage"),
    [
        (1, queue_twice),
        (2, leak_slots),
        (3, let_prompts_run_on),
        (4, preempt_with_batches_in_flight),
        (5, free_under_the_device),
        (6, wait_for_offers),
    ],
)
def test_a_broken_invariant_is_noticed(monkeypatch, invariant, sabotage):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=rf"invariant {invariant}\b"):
        explore("refill")
