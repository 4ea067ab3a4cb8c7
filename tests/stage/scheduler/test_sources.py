"""Replies in the cache, and loads from peers and tiers, on a fake device and clock."""

from dataclasses import replace

import pytest

from pd.handoff.messages import Borrow
from stage.api import Holder, LoadedTokens, Namespace, Phase
from stage.cache.kinds import Full, Window
from stage.scheduler.sequence import Wait
from tests.support.engines.simulation import DENSE, World, request

LAYOUTS = DENSE, (Window(20),), (Full(), Window(20))


def run(world, node, *requests):
    """Run requests, check their tokens, and return the first one's statistics."""
    for each in requests:
        world.outputs.pop(each.id, None)
        node.engine.add(each)
    world.settle()
    world.assert_right(*requests)
    return world.outputs[requests[0].id][0].prefill_stats


def next_turn(world, last, **fields):
    prompt = *last.prompt, *world.expected_tokens(last), 1, 2, 3
    return replace(last, id=f"{last.id}+", prompt=prompt, **fields)


def flush(world, node):
    """Push everything out of a node's pool."""
    node.kv_cache.pool.free(node.kv_cache.pool.allocate(node.kv_cache.pool.total))


@pytest.mark.parametrize("kinds", LAYOUTS)
@pytest.mark.parametrize("speculate", [0, 3])
def test_a_reply_is_a_hit_only_as_far_as_the_next_turn_repeats_it(kinds, speculate):
    world = World(4, kinds=kinds, speculate=speculate)
    node = world.add_node("w", 64, lazy=True)
    run(world, node, first := request("a", 40, 60))
    kept = next_turn(world, first)
    dropped = replace(kept, prompt=(*first.prompt, *kept.prompt[60:]))
    changed = replace(
        kept, prompt=(*kept.prompt[:70], (kept.prompt[70] + 1) % 50, *kept.prompt[71:])
    )
    hits = [run(world, node, each).cached_tokens for each in (kept, dropped, changed)]
    assert hits == [96, 32, 64]


@pytest.mark.parametrize("kinds", LAYOUTS)
def test_a_prefill_worker_loads_the_reply_from_the_decode_worker(kinds):
    world = World(kinds=kinds)
    world.add_node("p", 32)
    decode = world.add_node("d", 32)
    run(world, decode, first := request("a", 40, 60, source="p"))
    stats = run(world, decode, next_turn(world, first, holder=Holder("d", 6)))
    assert (stats.cached_tokens, stats.transferred_tokens) == (96, 7)
    assert stats.loaded_tokens == LoadedTokens(peer=64 if Full() in kinds else 32)


@pytest.mark.parametrize("kinds", LAYOUTS)
def test_a_stream_moves_with_its_kv(kinds):
    world = World(1, kinds=kinds)
    old, new = world.add_node("old", 32), world.add_node("new", 32)
    old.engine.add(whole := request("a", 40, 120))
    world.run_until(lambda: len(world.tokens("a")) >= 70)
    old.engine.abort("a")
    outputs, depths = zip(*world.expected(whole)[1][:65], strict=True)
    moved = replace(whole, outputs=outputs, depths=depths, holder=Holder("old", 6), is_resumed=True)
    assert run(world, new, moved).cached_tokens == 96


@pytest.mark.parametrize(("prompt_len", "made"), [(16, 1), (20, 13), (20, 14), (32, 17)])
def test_twins_that_replay_the_same_outputs_share_them_up_to_any_border(prompt_len, made):
    world = World(1, max_num_batched_tokens=8)
    node, whole = world.add_node("w", 32), request("a", prompt_len, 30)
    outputs, depths = zip(*world.expected(whole)[1][:made], strict=True)
    run(world, node, *(replace(whole, id=name, outputs=outputs, depths=depths) for name in "ab"))


def test_one_hit_is_put_together_from_every_source():
    world = World(always_load=True)
    node = world.add_node("w", 16, host_pages=2, has_disk=True)
    peer, writer = world.add_node("peer", 16), world.add_node("writer", 16, has_disk=True)
    for worker, length in ((node, 33), (peer, 65), (writer, 113)):
        run(world, worker, request("a", length, 1))
    flush(world, node)
    stats = run(world, node, replace(request("a", 130), holder=Holder("peer", 4)))
    assert (stats.cached_tokens, stats.loaded_tokens) == (112, LoadedTokens(32, 32, 48))


@pytest.mark.parametrize(("has", "cached"), [(0, 0), (33, 32)])
def test_a_peer_lends_what_it_still_has_and_the_rest_is_computed(has, cached):
    world = World()
    node, peer = world.add_node("w", 16), world.add_node("peer", 16)
    run(world, peer, request("a" if has else "b", has or 50, 1))
    stats = run(world, node, replace(request("a", 100), holder=Holder("peer", 6)))
    assert (stats.cached_tokens, stats.loaded_tokens.peer) == (cached, cached)


@pytest.mark.parametrize(("always_load", "loads"), [(False, 0), (True, 1)])
def test_pages_are_loaded_only_if_that_is_sooner_than_computing_them(always_load, loads):
    world = World(1, always_load=always_load)
    node, peer = world.add_node("w", 16), world.add_node("peer", 16)
    costs = node.scheduler.cost_model.costs
    node.scheduler.cost_model.costs = costs._replace(row=1e-6, attention=1e-9)
    run(world, peer, request("a", 100))
    run(world, node, replace(request("a", 100), holder=Holder("peer", 6)))
    assert sum(isinstance(each, Borrow) for each in world.sent) == loads


def test_two_full_workers_load_from_each_other_and_outlive_the_death_of_one():
    for dies in (False, True):
        world = World(watermark=0)
        a, b = world.add_node("a", 8), world.add_node("b", 8)
        run(world, a, x := request("x", 100, 20))
        run(world, b, y := request("y", 100, 20))
        world.outputs.clear()
        a.engine.add(replace(y, holder=Holder("b", 6)))
        b.engine.add(replace(x, holder=Holder("a", 6)))
        world.turn(reads=False)
        if dies:
            world.kill("b")  # and nobody says so
            world.now += 3
        world.settle()
        world.assert_right(y, *[x] * (not dies))


def test_nothing_that_is_loaded_or_stored_across_a_reset_is_a_hit_after_it():
    world = World()
    node = world.add_node("w", 16, host_pages=16, has_disk=True)
    run(world, node, first := request("a", 100))
    flush(world, node)
    node.engine.add(replace(first, id="again"))
    world.run_until(lambda: node.engine.requests["again"].blocked_on is Wait.READS)
    node.scheduler.reset_prefix_cache(1)
    world.settle()
    assert not node.kv_cache.pool.cached[0] and not node.scheduler.sources.host_pool.cached[0]
    assert run(world, node, replace(first, namespace=Namespace(epoch=1))).cached_tokens == 0
    assert node.disk.epoch == 1


def test_a_page_that_is_being_copied_is_not_reused():
    """The copies move one page in ten steps, in a tiny pool with aborts and preemptions."""
    world = World(watermark=0, always_load=True)
    node, hits = world.add_node("w", 8, lazy=True, host_pages=64), 0
    for turn in range(4):
        requests = [request(f"{name}{turn}", 40, 30) for name in "abcd"]
        for each in requests:
            node.engine.add(each)
        for step in range(5000):
            node.step()
            if step % 10 == 0:
                node.copier.run_some()
            if step == 15:
                node.engine.abort(requests.pop(turn).id)
            if world.is_empty():
                break
        world.assert_right(*requests)
        hits += sum(world.outputs[e.id][0].prefill_stats.loaded_tokens.host for e in requests)
    assert world.is_empty() and not node.scheduler.sources.host_pool.num_used
    assert hits >= 5 * 32 and node.preemptions["copy"]


def test_a_disk_that_hangs_costs_hits_and_one_short_wait_but_no_request():
    world = World(watermark=0)
    node = world.add_node("w", 8, has_disk=True)
    run(world, node, request("a", 100))
    flush(world, node)
    node.disk.is_hung = True
    for name, limit_s in (("a2", 2.2), ("b", 0.7), ("c", 0.7), ("d", 0.7)):
        node.engine.add(each := request(name, 100, 25))  # each needs the whole pool
        began = world.now
        while name in node.engine.requests:
            world.turn()
            world.now += 0.001
        world.assert_right(each)
        assert world.now - began < limit_s
    world.now += 31
    world.settle()


def test_a_stream_that_needs_a_page_takes_it_from_a_store_and_not_from_another_stream():
    world = World(watermark=0)
    node = world.add_node("w", 8, has_disk=True)
    node.engine.add(stream := request("s", 10, 100))
    node.engine.add(request("a", 90, 1))
    world.run_until(lambda: len(world.tokens("s")) >= 1 and "a" not in node.engine.requests)
    node.disk.is_hung = True
    world.run_until(lambda: "s" not in node.engine.requests)
    world.assert_right(stream)
    assert not any(node.preemptions.values())


def test_loads_that_share_a_link_are_not_given_up_while_computing_them_all_would_take_longer():
    world = World(1)
    node, peer = world.add_node("w", 800), world.add_node("peer", 800)
    requests = [request(name, 1500, 1) for name in "abcd"]  # each takes 1.6 s to compute
    run(world, peer, *requests)
    world.outputs.clear()
    for each in requests:
        node.engine.add(replace(each, holder=Holder("peer", 93)))
    for _ in range(5):
        world.turn(reads=False)
        world.now += 1
    world.settle()
    assert [world.outputs[each.id][0].prefill_stats.cached_tokens for each in requests] == [
        1488
    ] * 4


def test_requests_that_share_a_prefix_load_it_once():
    world = World()
    node = world.add_node("w", 200, has_disk=True)
    run(world, node, first := request("a", 330, 1))
    flush(world, node)
    requests = [replace(first, id=str(n), prompt=(*first.prompt, n)) for n in range(6)]
    run(world, node, *requests)
    stats = [world.outputs[each.id][0].prefill_stats for each in requests]
    assert [each.cached_tokens for each in stats] == [320] * 6
    assert sum(each.loaded_tokens.disk for each in stats) == 320


@pytest.mark.parametrize("lacks", ["a slot", "pages that a stream holds"])
def test_a_slow_store_goes_on_if_giving_it_up_would_let_nobody_in(lacks):
    world = World(watermark=0)
    node = world.add_node("w", 16, has_disk=True, max_num_seqs=1 if lacks == "a slot" else 2)
    node.engine.add(request("a", 100, 100))
    world.run_until(lambda: node.queues.running)
    node.disk.is_hung = True
    world.run_until(lambda: world.tokens("a"))
    node.engine.add(request("b", 200))
    stores = set(node.scheduler.sources.stores)
    for _ in range(5):
        world.turn()
        world.now += 1
    assert stores and stores <= node.scheduler.sources.stores.keys()


def test_an_import_is_not_written_to_the_disk_again():
    world = World()
    world.add_node("p", 16, has_disk=True)
    decode, copies = world.add_node("d", 16, has_disk=True), []
    start = decode.copier.start
    decode.copier.start = lambda copy: copies.append(copy) or start(copy)
    run(world, decode, replace(request("a", 70, 20), phase=Phase.IMPORT, source="p"))
    assert [len(copy.pages) for copy in copies if copy.overwrites] == [1]
