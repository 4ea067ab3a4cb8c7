"""Room in the pools of a split cluster goes by priority, and is shared fairly between peers."""

from dataclasses import replace

import pytest

from pd.handoff.messages import Commit
from stage.api import Namespace
from stage.scheduler.sequence import Wait
from tests.support.engines.simulation import World, request


def add(node, *args, **fields):
    node.engine.add(added := request(*args, **fields))
    return added


def steps_to_first_token(world, node, name):
    before = node.engine.steps
    world.run_until(lambda: world.outputs[name])
    return node.engine.steps - before


@pytest.mark.parametrize("prompt_len", [200, 450])
def test_a_full_decode_worker_keeps_no_other_waiting(prompt_len):
    def wait(others):
        world = World(1)
        _, full, idle = (world.add_node(name, 64) for name in ("p", "full", "idle"))
        ahead = [add(full, chr(97 + n), 200, 50, source="p") for n in range(others)]
        for _ in range(20):
            world.turn()
        last = add(idle, "z", prompt_len, source="p")
        steps = steps_to_first_token(world, idle, "z")
        world.settle()
        world.assert_right(*ahead, last)
        return steps

    assert wait(others=12) <= wait(others=0) + 2


def test_a_prompt_that_needs_most_of_the_pool_waits_only_for_what_a_peer_holds_already():
    world = World(1)
    prefill, full, idle = (world.add_node(name, 64) for name in ("p", "full", "idle"))
    for n in range(12):
        add(full, chr(97 + n), 200, 50, source="p")
    for _ in range(20):
        world.turn()
    add(idle, "z", 900, source="p")
    world.run_until(lambda: "idle/0" in prefill.leases)
    waiting = set(prefill.queues.waiting)
    world.run_until(lambda: prefill.leases["idle/0"].pages)
    assert len(waiting) > 4 and len(waiting - set(prefill.queues.waiting)) == 1


def test_exports_that_share_a_prefix_count_it_once_against_their_peers_share():
    world = World(1)
    prefill, decode = (world.add_node(name, 64) for name in "pd")
    add(decode, "a", 400, source="p")
    world.settle()
    for n in range(5):
        add(decode, f"a{n}", 400, source="p")
    world.run_until(lambda: prefill.leases)
    assert len(prefill.leases) == 5 and not prefill.queues.waiting


@pytest.mark.parametrize("prompt_len", [200, 700])
def test_a_high_priority_starts_as_soon_in_full_pools_as_in_empty_ones(prompt_len):
    def wait(others):
        world = World(1)
        prefill, *decodes = (world.add_node(name, 64) for name in "pde")
        low = [
            add(decodes[n % 2], chr(97 + n), 200, 50, source="p", priority=1) for n in range(others)
        ]
        for _ in range(25):
            world.turn()
        high = add(decodes[0], "z", prompt_len, source="p")
        steps = steps_to_first_token(world, decodes[0], "z")
        assert not others or prompt_len < 700 or prefill.preemptions["revoke"]
        world.settle()
        world.assert_right(*low, high)
        return steps

    assert wait(others=24) <= wait(others=0) + 2


def test_an_import_whose_prompt_is_slow_gives_its_pages_to_a_higher_priority():
    world = World(1)
    world.add_node("p", 64, max_num_batched_tokens=16)
    decode = world.add_node("d", 32)
    slow = add(decode, "slow", 480, source="p", priority=1)
    world.run_until(lambda: decode.engine.requests["slow"].blocked_on is Wait.READS)
    urgent = add(decode, "urgent", 100)
    assert steps_to_first_token(world, decode, "urgent") < 8
    world.settle()
    world.assert_right(slow, urgent)
    assert decode.preemptions == {"copy": 0, "replay": 0, "revoke": 1}


@pytest.mark.parametrize(("priority", "revoked"), [(-1, 1), (0, 0)])
def test_only_a_strictly_higher_priority_revokes_a_lease(priority, revoked):
    world = World(1)
    prefill = world.add_node("p", max_num_seqs=1, max_num_batched_tokens=4)
    exported = add(world.add_node("d"), "export", 60, source="p")
    world.run_until(lambda: prefill.queues.running)
    local = add(prefill, "local", 4, priority=priority)
    world.settle()
    world.assert_right(exported, local)
    assert prefill.preemptions["revoke"] == revoked


@pytest.mark.parametrize("moment", range(1, 12))
def test_nothing_from_before_a_reset_is_cached_after_it(moment):
    world = World(1, max_num_batched_tokens=32)
    prefill, decode = (world.add_node(name) for name in "pd")
    old = add(decode, "a", 100, source="p")
    for node in (decode, prefill):
        for _ in range(moment):
            world.turn()
        node.scheduler.reset_prefix_cache(epoch=1)
    world.settle()
    assert not any(node.kv_cache.pool.cached[0] for node in (prefill, decode))
    new = [replace(old, id=name, namespace=Namespace(epoch=1)) for name in ("cold", "warm")]
    for each in new:
        decode.engine.add(each)
        world.settle()
    world.assert_right(old, *new)
    assert [world.outputs[each.id][0].prefill_stats.cached_tokens for each in new] == [0, 96]


def test_a_reset_holds_though_its_router_has_not_heard_of_an_earlier_one():
    world = World(1, max_num_batched_tokens=32)
    node = world.add_node("w")
    node.engine.add(replace(request("a", 100), namespace=Namespace(epoch=5)))
    world.turn()
    node.scheduler.reset_prefix_cache(epoch=1)
    world.settle()
    assert not node.kv_cache.pool.cached[0]


def test_a_request_that_only_scores_its_prompt_moves_no_kv():
    world = World()
    world.add_node("p")
    scored = add(world.add_node("d"), "a", 40, 0, source="p", prompt_logprobs=0)
    world.settle()
    world.assert_right(scored)
    assert not any(isinstance(message, Commit) for message in world.sent)
