"""Which conversations stay cached when they do not all fit, on a fake device."""

import random
from dataclasses import replace

import pytest

from stage.api import PAGE_TOKENS, Holder, Phase, Request, SamplingParams, prefix_hashes
from tests.support.engines.simulation import VOCAB, World


def text(seed, pages):
    return tuple(random.Random(seed).choices(range(1, VOCAB), k=pages * PAGE_TOKENS + 1))


def hit(world, node, prompt, **fields):
    """Run a prompt, and return the pages that were not computed."""
    node.engine.add(replace(Request("r", prompt, SamplingParams(1)), **fields))
    world.settle()
    return world.outputs.pop("r")[0].prefill_stats.cached_tokens // PAGE_TOKENS


def one_node(pages, **options):
    world = World(1, watermark=0, always_load=True)
    return world, world.add_node("w", pages, **options)


def test_the_least_recently_used_goes_first_and_a_prefix_outlives_its_end():
    world, node = one_node(7)
    a, b = text("a", 3), text("b", 3)
    for prompt in (a, b, a, text("c", 1)):
        hit(world, node, prompt)
    assert set(prefix_hashes(a) + prefix_hashes(b)[:2]) <= node.kv_cache.pool.cached[0].keys()
    assert prefix_hashes(b)[2] not in node.kv_cache.pool.cached[0]


@pytest.mark.parametrize(("pool", "host", "kept"), [(17, 0, 3), (5, 16, 3)])
def test_of_conversations_that_take_turns_and_do_not_fit_some_stay_whole(pool, host, kept):
    world, node = one_node(pool, host_pages=host)
    rounds = [[hit(world, node, text(name, 4)) for name in range(6)] for _ in range(6)]
    assert all(hits.count(4) >= kept for hits in rounds[2:]), rounds


def test_conversations_that_have_ended_make_room_for_new_ones():
    world, node = one_node(17)
    for names in ("abcdef", "xyz"):
        rounds = [[hit(world, node, text(name, 4)) for name in names] for _ in range(6)]
    assert rounds[-1] == rounds[-2] == [4, 4, 4]


def test_a_flood_of_prompts_that_never_return_pushes_out_no_conversation():
    world, node = one_node(17)
    hits = []
    for turn in range(6):
        hits.append(hit(world, node, text("talk", 4)))
        for once in range(4):
            hit(world, node, text(f"{turn} {once}", 5))
    assert hits == [0, 0, 4, 4, 4, 4], "the second turn shows that it returns, and how soon"


def test_a_new_conversation_hits_in_a_pool_that_is_full_of_old_ones():
    world, node = one_node(17)
    for name in range(12):
        hit(world, node, text(name, 4))
        if name:
            assert hit(world, node, text(name - 1, 4)) == 4


def test_a_pair_of_workers_caches_what_fits_neither_alone():
    world = World(1, watermark=0, always_load=True)
    world.add_node("p", 17)
    decode, handoff = world.add_node("d", 17), {"phase": Phase.IMPORT, "source": "p"}
    rounds = [
        [
            hit(world, decode, text(n, 4), holder=Holder("d", 4), source_keeps=n < 3, **handoff)
            for n in range(6)
        ]
        for _ in range(4)
    ]
    assert rounds[1:] == [[4] * 6] * 3
