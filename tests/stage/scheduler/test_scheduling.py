"""What each policy, exit mode and admission rule does, on a fake device."""

from dataclasses import replace
from itertools import pairwise

import pytest

from stage.api import SamplingParams
from stage.scheduler.batch import Operation
from stage.scheduler.batching.cost_model import SMALL_MODEL, CostModel
from stage.scheduler.batching.policy import POLICIES
from stage.scheduler.exits import exit_rule_for
from stage.scheduler.sequence import Sequence, Wait, WorkKey
from stage.scheduler.speculation.shallow_loops import ShallowLoops
from stage.settings import StageSettings
from tests.support.engines.simulation import World, request


def one_node(pages=64, loops=4, lazy=False, **settings):
    world = World(loops, **{"watermark": 0} | settings)
    return world, world.add_node("w", pages, lazy)


def add(node, *args, **fields):
    node.engine.add(added := request(*args, **fields))
    return added


def loops_of(node):
    """The spans of every RECURRENT pass so far."""
    passes = [each for batch in node.device.history for each in batch.passes]
    return [each.spans for each in passes if each.operation is Operation.RECURRENT]


def is_waiting(node, name):
    return node.engine.requests[name].blocked_on is Wait.ADMISSION


# Policies.


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("lazy", [False, True])
def test_only_no_refill_holds_a_cohort_together(policy, lazy):
    world, node = one_node(policy=policy, lazy=lazy)
    requests = [add(node, name, 4, 20, exit_threshold=0.5) for name in "abcd"]
    world.settle()
    world.assert_right(*requests)
    mixes_depths = any(len({span.depth for span in spans}) > 1 for spans in loops_of(node))
    assert mixes_depths == (policy != "no-refill")


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize(
    ("policy", "loops_of_a_batch", "shared"),
    [("refill", 4, 0), ("no-refill", 4, 0), ("split-prefill", 1, 0), ("mixed", 1, 1)],
)
def test_a_long_prompt_delays_a_stream_by_a_bounded_number_loop_starts(
    policy, loops_of_a_batch, shared, batches
):
    world, node = one_node(policy=policy, max_num_batched_tokens=16, max_prompt_batches=batches)
    add(node, "stream", 1, 60)
    world.run_until(lambda: world.tokens("stream"))
    add(node, "long", 400, 1)
    world.settle()
    with_stream = [
        i for i, spans in enumerate(loops_of(node)) if spans[0].sequence.request.id == "stream"
    ]
    longest_wait = max(later - earlier - 1 for earlier, later in pairwise(with_stream))
    assert longest_wait == loops_of_a_batch * batches - shared


@pytest.mark.parametrize("policy", POLICIES)
def test_streams_at_full_depth_fall_into_step_and_share_each_coda(policy):
    world, node = one_node(policy=policy)
    for name in "abcd":
        add(node, name, 4, 40)
        for _ in range(7):
            node.step()
    world.settle()
    assert sum(WorkKey.DECODE_CODA in batch.works for batch in node.device.history) < 50


# Early exit.


@pytest.mark.parametrize(
    ("mode", "least", "threshold", "depth"),
    [
        ("gate", 1, 0.35, 2),
        ("gate", 1, 0.1, 1),
        ("gate", 3, 0.1, 3),
        ("gate", 3, 0.65, 3),
        ("gate", 1, 0.75, 4),
        ("delayed", 1, 0.35, 3),
        ("delayed", 1, 0.65, 4),
        ("random_lookahead", 1, 0.22, 3),
        ("random_lookahead", 1, 0.35, 4),
    ],
)
def test_each_mode_leaves_where_its_rule_says(mode, least, threshold, depth):
    """The gates are 0.2, 0.25 and 0.5, so the cumulative ones are 0.2, 0.4 and 0.7."""
    params = SamplingParams(min_loops=least, max_loops=4, exit_threshold=threshold)
    rule = exit_rule_for(StageSettings(exit_mode=mode), params, output=0)
    for loop, gate in enumerate([0.2, 0.25, 0.5], start=1):
        rule.observe(loop, gate)
    assert rule.earliest == rule.latest == depth


def test_skipped_loops_are_not_run_and_no_gate_is_computed_in_vain():
    world, node = one_node()
    add(node, "early", 1, 30, exit_threshold=0.5)
    add(node, "full", 1, 30)
    world.settle()
    spans = [span for spans in loops_of(node) for span in spans]
    depths = [output.token.depth for outputs in world.outputs.values() for output in outputs]
    assert len(spans) == sum(depths) < 4 * len(depths)
    gated = {(span.sequence.request.id, span.depth + 1) for span in spans if span.gate}
    assert gated == {("early", 1), ("early", 2), ("early", 3)}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("loops", [1, 4, 32])
def test_the_next_tokens_loops_are_queued_before_a_token_is_read(loops, policy):
    world, node = one_node(loops=loops, lazy=True, policy=policy)
    add(node, "a", 1, 9)
    for read in range(2, 8):
        world.run_until(lambda read=read: len(world.tokens("a")) == read)
        queued = [ticket.batch.works for ticket in node.device.queue]
        assert queued == [(WorkKey.DECODE_RECURRENT,)] * min(loops, 4)


def test_the_delayed_mode_runs_the_next_loop_before_it_reads_a_gate():
    world, node = one_node(lazy=True, exit_mode="delayed")
    add(node, "a", 1, 2, min_loops=1, exit_threshold=0.01)

    submit, unread = node.device.submit, []

    def note_unread_gates(batch):
        if batch.works == (WorkKey.DECODE_RECURRENT,):
            unread.append(
                [t.batch.passes[0].spans[0].gate is not None for t in node.device.queue][-1:]
            )
        return submit(batch)

    node.device.submit = note_unread_gates
    world.settle()
    assert unread == [[False], [True]]


def test_a_trace_is_a_ring_from_an_offset_that_the_seed_gives():
    world, node = one_node(exit_mode="trace", exit_trace=(2, 3, 4))
    add(node, "a", 3, 6, seed=1, max_loops=3)
    world.settle()
    assert [output.token.depth for output in world.outputs["a"]] == [4, 3, 3, 2, 3, 3]


# Speculation.


def test_a_round_runs_each_loop_once_for_each_token():
    world, node = one_node(speculate=3)
    asked = add(node, "a", 1, 5)
    world.settle()
    world.assert_right(asked)
    passes = [each for batch in node.device.history for each in batch.passes]
    loops = [each.spans for each in passes if each.operation is Operation.RECURRENT][4:14]
    drafting = [(1 + step, 2 + step, depth) for step in range(4) for depth in (0, 1)]
    assert [(s.start, s.stop, s.depth) for (s,) in loops] == [*drafting, (1, 5, 2), (1, 5, 3)]


def test_drafts_get_fewer_as_they_fail_or_as_batches_grow_and_are_tried_again_later():
    proposer = ShallowLoops(StageSettings(speculate=8), CostModel(SMALL_MODEL, 4, ridge_rows=16))

    def drafts(streams, others=0):
        return proposer.plan([Sequence(request("a", 1), 0)], streams, others)[0]

    assert drafts(1) >= drafts(4) > drafts(16) > drafts(64) == drafts(1, others=1) == 0
    for _ in range(30):
        proposer.observe(drafted=1, accepted=0)
    assert drafts(1) == 0
    for _ in range(300):
        proposer.observe(drafted=0, accepted=0)
    assert drafts(1) > 0


# Admission and preemption.


@pytest.mark.parametrize(("max_bypass", "max_scan", "passing"), [(0, 9, 0), (2, 9, 2), (9, 4, 3)])
def test_short_requests_pass_a_blocked_one_within_both_bounds(max_bypass, max_scan, passing):
    world, node = one_node(pages=10, max_bypass=max_bypass, max_scan=max_scan, shortest_first=0)
    add(node, "holder", 60)
    add(node, "long", 120)
    for name in "uvwxyz":
        add(node, name, 4)
    node.step()
    assert is_waiting(node, "long")
    assert len(node.scheduler.queues.running) == 1 + passing
    world.settle()


def test_a_short_prompt_goes_before_long_ones_and_is_not_slowed_by_their_chunks():
    world, node = one_node(pages=200, loops=1, max_num_batched_tokens=256)
    long = [add(node, name, 1000) for name in "ab"]
    node.step()
    assert is_waiting(node, "b"), "its pages would lie idle"
    world.run_until(lambda: node.engine.requests["a"].num_computed)
    node.device.history.clear()
    short = add(node, "short", 20)
    world.run_until(lambda: world.tokens("short"))
    assert sum(span.stop - span.start for spans in loops_of(node) for span in spans) == 20
    for name in "uvw":
        add(node, name, 20, 1)
        world.run_until(lambda name=name: world.tokens(name))
    node.device.history.clear()
    world.run_until(lambda: loops_of(node))
    assert [span.stop - span.start for span in loops_of(node)[0]] == [64], "short ones are usual"
    world.settle()
    world.assert_right(*long, short)


def test_a_long_prompt_waits_for_later_short_ones_only_for_a_multiple_of_its_own_time():
    world, node = one_node(pages=200, loops=1, max_num_batched_tokens=32, shortest_first=5)
    add(node, "long", 500)
    limit_s = 5 * SMALL_MODEL.prompt(1, 0, 500)
    for number in range(10_000):
        if world.tokens("long"):
            break
        if len(node.engine.requests) < 5:
            node.engine.add(replace(request(chr(200 + number), 32, 1), id=str(number)))
        world.turn()
        world.now += 0.01
    assert 0.9 * limit_s < world.now < 1.3 * limit_s


@pytest.mark.parametrize(
    ("settings", "running", "pages"),
    [({}, 4, 4), ({"watermark": 0.5}, 2, 2), ({"page_growth": "reserved"}, 1, 3)],
)
def test_pages_are_taken_as_needed_above_a_watermark_or_all_at_once(settings, running, pages):
    world, node = one_node(pages=4, **settings)
    requests = [add(node, name, 10, 30) for name in "abcd"]
    node.step()
    assert (len(node.scheduler.queues.running), node.kv_cache.pool.num_used) == (running, pages)
    world.settle()
    world.assert_right(*requests)
    assert any(node.preemptions.values()) == (running > 1)


@pytest.mark.parametrize(("priorities", "victim"), [((0, 0, 0), "large"), ((0, 0, 1), "small")])
def test_the_victim_is_of_the_lowest_priority_and_then_the_largest(priorities, victim):
    world, node = one_node(pages=6)
    for name, length, priority in zip(
        ["grower", "large", "small"], [28, 33, 2], priorities, strict=True
    ):
        add(node, name, length, 12, priority=priority)
    world.run_until(lambda: node.queues.waiting and world.outputs)
    assert node.queues.waiting[0].request.id == victim


@pytest.mark.parametrize("limit", [{"pages": 3}, {"max_num_seqs": 1}], ids=["pages", "slots"])
@pytest.mark.parametrize("source", [None, "p"], ids=["local", "import"])
@pytest.mark.parametrize(("priority", "first"), [(-1, "new"), (0, "old")])
def test_only_a_strictly_higher_priority_preempts(limit, source, priority, first):
    world, node = one_node(**limit)
    world.add_node("p", max_num_seqs=1)
    old = add(node, "old", 17, 30)
    world.run_until(lambda: world.tokens("old"))
    new = add(node, "new", 20, 2, source=source, priority=priority)
    world.run_until(lambda: len(node.engine.requests) == 1)
    assert first not in node.engine.requests
    world.settle()
    world.assert_right(old, new)


@pytest.mark.slow
def test_imports_with_no_slot_in_sight_leave_the_pages_to_those_that_run():
    world, node = one_node(pages=12, max_num_seqs=1)
    world.add_node("p", max_num_seqs=8)
    requests = [add(node, name, 40, 60, source="p") for name in "abcdef"]
    world.settle()
    world.assert_right(*requests)
    assert not any(node.preemptions.values())


def test_nobody_is_preempted_for_pages_that_others_would_still_hold():
    world, node = one_node(pages=16)
    add(node, "a, urgent", 161, 14, priority=-1)
    world.run_until(lambda: world.outputs)
    for name in ("a1", "a2"):  # the same prompt
        add(node, name, 161, 14, priority=1)
    world.run_until(lambda: len(world.outputs) == 3)
    add(node, "large", 120)
    node.step()
    assert is_waiting(node, "large")
    assert not any(node.preemptions.values())


def test_nobody_is_preempted_for_pages_that_are_the_waiting_requests_own_hits():
    world, node = one_node(pages=16)
    add(node, "urgent", 70, 9, priority=-1)
    add(node, "a, low", 145, 14, priority=1)
    world.run_until(lambda: len(world.outputs) == 2)
    longer = add(node, "a, longer", 190)  # it hits 9 pages, lacks 2 more, and the victim frees 1
    node.step()
    assert is_waiting(node, "a, longer")
    assert not any(node.preemptions.values())
    world.settle()
    world.assert_right(longer)


def test_a_victim_that_later_ones_make_needless_is_spared():
    world, node = one_node(pages=12)
    add(node, "small", 4, 9, priority=2)
    add(node, "large", 165, 9, priority=1)
    world.run_until(lambda: len(world.outputs) == 2)
    add(node, "urgent", 100)
    node.step()
    assert [each.request.id for each in node.queues.waiting] == ["large"]


def test_a_half_done_chunk_is_rewound():
    world, node = one_node(max_num_seqs=1, max_num_batched_tokens=16)
    slow = add(node, "slow", 40, prompt_logprobs=0)
    sequence = node.engine.requests["slow"]
    world.run_until(lambda: (sequence.num_computed, sequence.depth) == (16, 2))
    add(node, "urgent", 4, priority=-1)
    node.step()
    assert (sequence.blocked_on, sequence.num_computed, sequence.depth) == (Wait.ADMISSION, 16, 0)
    world.settle()
    world.assert_right(slow)


def test_outputs_of_mixed_depths_are_replayed_in_one_chunk():
    world, node = one_node(max_num_seqs=1, swap_space=0)
    victim = add(node, "victim", 3, 30, min_loops=1, exit_threshold=0.5)
    world.run_until(lambda: len(world.tokens("victim")) == 20)
    add(node, "urgent", 4, priority=-1)
    world.settle()
    world.assert_right(victim)
    starts = [
        b.passes[0].spans[0] for b in node.device.history if WorkKey.PROMPT_PRELUDE in b.works
    ]
    assert [(span.start, span.stop) for span in starts[-2:]] == [(0, 3), (3, 22)]


# The prefix cache.


@pytest.mark.parametrize(("enabled", "cached"), [(True, 16), (False, 0)])
def test_the_cache_holds_no_token_that_left_the_loop_early_and_can_be_turned_off(enabled, cached):
    world, node = one_node(enable_prefix_caching=enabled)
    first = add(node, "a", 20, 30, max_loops=1)
    world.settle()
    longer = replace(first, id="b", prompt=(*first.prompt, *world.tokens("a")))
    node.engine.add(longer)
    world.settle()
    world.assert_right(longer)
    assert world.outputs["b"][0].prefill_stats.cached_tokens == cached


@pytest.mark.parametrize("source", [None, "p"])
def test_prompts_that_arrive_together_compute_their_common_prefix_once(source):
    world, node = one_node(max_num_batched_tokens=32)
    world.add_node("p", 64)
    requests = [add(node, name, 100, source=source) for name in ("a1", "a2", "a3")]
    world.settle()
    world.assert_right(*requests)
    assert [world.outputs[each.id][0].prefill_stats.cached_tokens for each in requests] == [
        0,
        96,
        96,
    ]


def test_a_prompt_that_began_beside_its_twin_takes_the_rest_from_the_cache():
    world, node = one_node(max_num_batched_tokens=20)
    requests = [add(node, "a2", 100)]
    node.step()
    requests.append(add(node, "a1", 50))
    world.settle()
    world.assert_right(*requests)
    assert world.outputs["a2"][0].prefill_stats.cached_tokens == 48 - 22  # it had computed 22
