"""The scheduler's invariants hold under every policy, and the checks notice when one does not."""

from collections import Counter

import pytest

from stage.api import PAGE_TOKENS, FinishReason
from stage.cache.kinds import CacheKind, Full, Recurrent, Window
from stage.cache.layout import pages_for
from stage.scheduler.batching import policy
from stage.scheduler.queues import WorkQueues
from stage.scheduler.resources.kv_cache_manager import KVCacheManager
from stage.scheduler.resources.states import States
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sequence import Wait, WorkKey
from tests.support.engines.machine import Machine

pytestmark = pytest.mark.slow


def explore(name, seeds=28, kinds=None, is_talk=False, tenants=1):
    seen = Counter()
    for seed in range(seeds):
        short_context = (0, 17, 0, 32)[seed % 4]  # past which LongRoPE changes its factors
        traits = short_context, kinds, is_talk, tenants
        machine = Machine(f"{name} {seed}", name, seed % 3 == 2, *traits)
        try:
            machine.run(moves=3000)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen += machine.seen
    return seen


@pytest.mark.parametrize("name", policy.POLICIES)
def test_invariants_hold_in_any_order_of_events(name):
    seen = explore(name)
    aborts = [("abort", wait) for wait in (Wait.OFFER, Wait.ADMISSION, Wait.READS, None)]
    endings = set(FinishReason) - {FinishReason.ABORT}  # an abort has no output
    waits = set(Wait) - {Wait.ENCODER}  # the fake model has no tower
    faults = ["never", "twice", "late", "resumed"]
    cache = ["copy", "replay", "revoke", "cache hit", "freed behind a window"]
    for case in [*aborts, *faults, *endings, *waits, *cache, "right", "wrong"]:
        assert seen[case] >= 3, f"the run hardly reached: {case}"
    assert min(seen["round with a grammar"], seen["chunk with a gate"], seen["outgrew"]) >= 3
    assert bool(seen[WorkKey.DECODE_RECURRENT, WorkKey.PROMPT_RECURRENT]) == (name == "mixed")


@pytest.mark.parametrize("name", policy.POLICIES)
def test_invariants_hold_while_tenants_take_turns(name):
    seen = explore(name, seeds=6, tenants=3)
    assert min(seen["copy"] + seen["replay"], seen["revoke"], seen[FinishReason.LENGTH]) >= 3


def test_conversations_are_right_whatever_their_pages_are_loaded_from():
    seen = explore("mixed", seeds=36, is_talk=True)
    faults = ["a load was given up", "killed while it lends"]
    for case in ["reply in the hit", "from peer", "from host", "from disk", *faults]:
        assert seen[case] >= 3, f"the run hardly reached: {case}"


HYBRID = Full(), Recurrent(2)


@pytest.mark.parametrize("name", policy.POLICIES)
def test_a_recurrent_state_is_right_in_any_order_of_events(name):
    seen = explore(name, seeds=10, kinds=HYBRID if "refill" in name else (Window(20), *HYBRID))
    for case in ["copy", "replay", "resumed", "cache hit", "right", "wrong"]:
        assert seen[case] >= 3, f"the run hardly reached: {case}"


def test_conversations_with_a_recurrent_state_are_right_from_every_source():
    seen = explore("mixed", seeds=30, kinds=HYBRID, is_talk=True)
    for case in ["reply in the hit", "from peer", "from host", "from disk", "a load was given up"]:
        assert seen[case] >= 3, f"the run hardly reached: {case}"


def test_a_snapshot_that_is_cached_for_the_wrong_prefix_is_noticed(monkeypatch):
    def names(self, hashes, pages):
        return original(self, hashes, min(pages, 1))

    def longest_hit(self, hashes, cached, most):
        return most * all(name in cached for name in self.names(hashes, most))

    original = Recurrent.names
    monkeypatch.setattr(Recurrent, "names", names)
    monkeypatch.setattr(Recurrent, "longest_hit", longest_hit)
    with pytest.raises(AssertionError, match=r"wrong|invariant 12"):  # a wrong reply may be cached
        explore("mixed", kinds=HYBRID, is_talk=True)


def test_a_snapshot_that_is_overwritten_is_noticed(monkeypatch):
    monkeypatch.setattr(States, "_is_kept", lambda *_: False)
    monkeypatch.setattr(States, "release_snapshots", lambda *_: None)
    with pytest.raises(AssertionError, match="invariant 13"):
        explore("mixed", kinds=HYBRID, is_talk=True)


class FirstPageAndBlock(CacheKind):
    """A made-up kind: a token sees the first three, and those of its own block of 24."""

    def attend(self, known):
        return [*known[:3], *known[(len(known) - 1) // 24 * 24 :]]

    def entries_used(self, start, stop):
        return [0, *range(max(1, start // 24 * 24 // PAGE_TOKENS), pages_for(stop))]

    def entries_left_behind(self, before, now):
        return sorted({*self.entries_used(before, now)} - {*self.entries_used(now, now + 1)})


@pytest.mark.parametrize(
    "kinds", [(FirstPageAndBlock(),), (Full(), FirstPageAndBlock(), Window(9))]
)
def test_the_scheduler_and_the_handoff_serve_a_kind_of_cache_that_they_do_not_know(kinds):
    seen = explore("mixed", seeds=12, kinds=kinds)
    for case in (FinishReason.LENGTH, "copy", "replay", "cache hit", "freed behind a window"):
        assert seen[case] >= 3, f"the run hardly reached: {case}"


def queue_twice(patch):
    def advance(self, sequence):
        before = sequence.state
        original(self, sequence)
        if (before, sequence.state) == (WorkKey.DECODE_CODA, WorkKey.DECODE_PRELUDE):
            self[before][sequence] = None

    original = WorkQueues.advance
    patch.setattr(WorkQueues, "advance", advance)


def leak_slots(patch):
    def free(self, sequence):
        sequence.slot = None
        original(self, sequence)

    original = KVCacheManager.free
    patch.setattr(KVCacheManager, "free", free)


def let_prompts_run_on(patch):
    def greedy(self):
        yield from [policy.CHUNK] * 50
        yield from policy.Policy.refill(self)

    patch.setitem(policy.POLICIES, "refill", (greedy, WorkKey.PROMPT_ATOMIC))


def preempt_with_batches_in_flight(patch):
    def admit(self):
        for victim in [s for s in self.queues.running if s.num_tickets > 1][:1]:
            self.queues.stop(victim, Wait.ADMISSION)
            return False
        return original(self)

    original = Scheduler.admit
    patch.setattr(Scheduler, "admit", admit)


def free_under_the_device(patch):
    def finish(self, sequence, *reason):
        tickets, sequence.num_tickets = sequence.num_tickets, 0
        original(self, sequence, *reason)
        sequence.num_tickets = tickets

    original = Scheduler._finish
    patch.setattr(Scheduler, "_finish", finish)


def wait_for_offers(patch):
    original = Scheduler.admit
    patch.setattr(Scheduler, "admit", lambda self: not self.queues[Wait.OFFER] and original(self))


def keep_pages_behind_windows(patch):
    patch.setattr(Window, "entries_left_behind", Full.entries_left_behind)


def cache_across_resets(patch):
    def hashes(self, sequence):
        return sequence.page_hashes or original(self, sequence)

    original = KVCacheManager._hashes
    patch.setattr(KVCacheManager, "_hashes", hashes)


@pytest.mark.parametrize(
    ("invariant", "sabotage"),
    [
        (1, queue_twice),
        (2, leak_slots),
        (3, let_prompts_run_on),
        (4, preempt_with_batches_in_flight),
        (5, free_under_the_device),
        (6, wait_for_offers),
        (12, keep_pages_behind_windows),
        (12, cache_across_resets),
    ],
)
def test_a_broken_invariant_is_noticed(monkeypatch, invariant, sabotage):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=rf"invariant {invariant}\b"):
        explore("refill")
