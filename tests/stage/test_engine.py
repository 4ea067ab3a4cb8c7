"""Rules of admission and stepping, on a fake device."""

from dataclasses import replace

import pytest

from stage.api import FinishReason
from stage.scheduler.sequence import Wait, WorkKey
from tests.support.engines.simulation import POISON, World, request


@pytest.fixture
def world():
    return World(loops=3, policy="refill")


def add(node, *requests):
    for each in requests:
        node.engine.add(each)
    return requests


def spans(batch):
    return [(span.sequence.request.id, span.start, span.stop) for span in batch.passes[0].spans]


def test_requests_that_arrive_together_share_a_batch_within_the_budget(world):
    node = world.add_node("w", max_num_batched_tokens=32)
    requests = add(node, request("a", 10), request("b", 17), request("c", 5))
    world.settle()
    prompts = [
        spans(batch) for batch in node.device.history if WorkKey.PROMPT_ATOMIC in batch.works
    ]
    assert prompts == [[("c", 0, 5), ("a", 0, 10), ("b", 0, 17)]]
    node.device.history.clear()
    requests += add(node, request("d", 40), request("e", 40))
    world.settle()
    prompts = [spans(b) for b in node.device.history if WorkKey.PROMPT_ATOMIC in b.works]
    assert all(sum(stop - start for _, start, stop in each) <= 32 for each in prompts)
    world.assert_right(*requests)


def test_admission_goes_by_priority_and_then_by_arrival(world):
    node = world.add_node("w", max_num_seqs=1)
    add(
        node,
        request("a", 4, priority=1),
        request("b", 4),
        request("c", 4),
        request("d", 4, priority=-1),
    )
    world.settle()
    assert list(world.outputs) == ["d", "b", "c", "a"]


def test_a_resumed_request_goes_first_among_its_priority(world):
    node = world.add_node("only", max_num_seqs=1)
    resumed = replace(request("c", 4), is_resumed=True)
    for each in (request("a", 4), request("b", 4, priority=-1), resumed):
        node.engine.add(each)
    world.settle()
    assert list(world.outputs) == ["b", "c", "a"]


def test_rows_at_different_depths_share_a_recurrent_batch(world):
    prefill, decode = world.add_node("p"), world.add_node("d")
    requests = add(decode, request("a", 4, 12, source=prefill.name))
    for name in "bcd":
        for _ in range(4):
            world.turn()
        requests += add(decode, request(name, 4, 12, source=prefill.name, max_loops=2))
    world.settle()
    recurrent = [b for b in decode.device.history if WorkKey.DECODE_RECURRENT in b.works]
    assert any(len({span.depth for span in batch.passes[0].spans}) > 1 for batch in recurrent)
    world.assert_right(*requests)


def test_the_next_token_is_submitted_before_the_last_is_read(world):
    node = world.add_node("w", lazy=True)
    requests = add(node, request("a", 4))
    world.run_until(lambda: any(WorkKey.DECODE_PRELUDE in b.works for b in node.device.history))
    assert not world.tokens("a")
    world.settle()
    world.assert_right(*requests)


def test_work_submitted_past_a_stop_token_gives_no_output(world):
    node = world.add_node("w", lazy=True)
    first, second, *_ = world.expected_tokens(request("a", 4, 9))
    add(node, request("a", 4, 9, stop_token_ids=(second,)))
    world.settle()
    assert world.tokens("a") == [first, second]
    assert world.outputs["a"][-1].finish_reason is FinishReason.STOP


def test_a_late_result_does_not_reach_a_new_request_with_the_same_id(world):
    node = world.add_node("w", lazy=True)
    add(node, request("a", 4))
    world.run_until(lambda: any(WorkKey.DECODE_CODA in b.works for b in node.device.history))
    node.engine.abort("a")
    assert node.kv_cache.pool.num_used == node.kv_cache.slots.num_used == 1
    again = add(node, request("a", 9))
    world.settle()
    world.assert_right(*again)


def test_an_import_that_waits_for_its_offer_hides_no_other_work(world):
    world.add_node("p")
    node = world.add_node("d", pages=4, max_num_seqs=1)
    _, local = add(node, request("a", 60, source="p"), request("b", 20))
    for _ in range(50):
        node.step()
    world.assert_right(local)


def test_a_finished_import_passes_a_request_that_waits_for_its_pages(world):
    world.add_node("p")
    node = world.add_node("d", pages=4)
    (imported,) = add(node, request("a", 40, source="p"))
    world.run_until(lambda: node.engine.requests["a"].blocked_on is Wait.READS)
    (urgent,) = add(node, request("b", 40, priority=-1))
    world.settle()
    world.assert_right(imported, urgent)


def test_what_can_never_fit_is_refused_without_being_queued(world):
    node = world.add_node("w", pages=2)
    _, fits = add(node, request("a", 30, 3), request("b", 30, 2))
    assert len(node.queues.waiting) == 1
    world.settle()
    assert [(o.token, o.finish_reason) for o in world.outputs["a"]] == [(None, FinishReason.ERROR)]
    world.assert_right(fits)


def test_a_request_with_non_finite_logits_fails_alone(world):
    node = world.add_node("w")
    _, healthy = add(node, replace(request("a", 4), prompt=(POISON,)), request("b", 4))
    world.settle()
    assert [output.finish_reason for output in world.outputs["a"]] == [FinishReason.ERROR]
    world.assert_right(healthy)


def test_work_that_cannot_advance_is_an_error_and_not_a_spin(world):
    node = world.add_node("w", pages=2)
    node.kv_cache.pool.allocate(2)
    add(node, request("a", 4))
    with pytest.raises(RuntimeError, match="stuck"):
        node.step()


def test_an_aborted_last_request_is_cleaned_up_without_running_the_model(world):
    node = world.add_node("w", lazy=True)
    add(node, request("a", 4))
    node.step()
    node.engine.abort("a")
    node.step()
    assert world.is_empty()
    assert len(node.device.history) == 1


def test_stats_tell_what_is_held_and_which_kinds_of_work_have_been_timed():
    world = World()
    prefill, decode = (world.add_node(name) for name in "pd")
    for node in (prefill, decode):
        del node.scheduler.cost_model.observe  # so that it times its batches after all
    decode.engine.add(request("a", 20, max_tokens=5, source="p"))
    world.run_until(lambda: world.tokens("a"))
    assert (decode.engine.stats().requests, decode.engine.stats().pages_used) == (1, 2)
    world.settle()
    stats = [node.engine.stats() for node in (prefill, decode)]
    assert [(each.timed_chunks, each.timed_steps) for each in stats] == [(1, 0), (0, 5)]
    assert not any(each.requests or each.pages_used or each.leases for each in stats)
