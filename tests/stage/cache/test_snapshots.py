"""Where recurrent states are kept as snapshots, on a fake device and with real models."""

import random
from dataclasses import replace

import pytest

from stage.api import Holder, Request, SamplingParams, SetupError, prefix_hashes, snapshot_name
from stage.cache.kinds import Full, Recurrent
from tests.support.engines import local
from tests.support.engines.machine import MostlyRightDrafts
from tests.support.engines.pair import split
from tests.support.engines.ranks import group
from tests.support.engines.simulation import World, request
from tests.support.models.checkpoints import assert_greedy
from tests.support.models.families import HYBRIDS, LONG_PROMPTS, save_family

HYBRID = Full(), Recurrent(3)


def hit(world, node, asked):
    """Run a request, check its reply, and return its cached tokens and the whole text."""
    world.outputs.pop(asked.id, None)
    node.engine.add(asked)
    world.settle()
    world.assert_right(asked)
    text = (*asked.prompt, *world.tokens(asked.id))
    return world.outputs[asked.id][0].prefill_stats.cached_tokens, text


def snapshots(node, text):
    """Return the lengths at which a node has a snapshot of a text."""
    names = enumerate(map(snapshot_name, prefix_hashes(text)), start=1)
    return [16 * pages for pages, name in names if name in node.kv_cache.pool.cached[-1]]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("opening", "border"), [(0, 96), (3, 96), (4, 80)])
def test_snapshots_are_kept_before_the_generation_prompt_and_at_the_replys_end(
    lazy, opening, border
):
    node = (world := World(1, kinds=HYBRID)).add_node("w", 32, lazy)
    _, text = hit(world, node, replace(request("a", 99, 50), generation_prompt_len=opening))
    assert snapshots(node, text) == [border, 144]


def test_prompts_that_part_where_there_is_no_snapshot_hit_from_the_third_on():
    node = (world := World(1, kinds=HYBRID)).add_node("w", 64)
    shared, tails = request("s", 99).prompt, [request(name, 40) for name in "abcde"]
    hits = [hit(world, node, replace(each, prompt=shared + each.prompt))[0] for each in tails]
    assert hits == [0, 0, 96, 96, 96]


def test_a_reply_that_is_kept_dropped_or_changed_hits_as_far_as_a_snapshot_allows():
    node = (world := World(1, kinds=HYBRID)).add_node("w", 64)
    _, text = hit(world, node, first := request("a", 70, 45))
    changed = (*text[:100], text[100] ^ 1, *text[101:])
    turns = [(*kept, 1, 2, 3) for kept in (text, text[:70], changed)]
    assert [hit(world, node, replace(first, prompt=turn))[0] for turn in turns] == [112, 64, 64]


@pytest.mark.parametrize(("kept", "holder", "cached"), [(115, (7, 7), 112), (70, (4, 0), 64)])
def test_a_prefill_worker_joins_its_peers_pages_with_either_ones_snapshot(kept, holder, cached):
    world = World(1, kinds=HYBRID, always_load=True)
    prefill, decode = world.add_node("p", 32), world.add_node("d", 32)
    _, text = hit(world, decode, first := request("a", 70, 45, source="p"))
    for page in list(prefill.kv_cache.pool.cached[0].values()):  # they were spare there
        prefill.kv_cache.pool._evict(page)
    turn = replace(first, prompt=(*text[:kept], 1, 2, 3), holder=Holder("d", *holder))
    assert hit(world, decode, turn)[0] == cached


def test_the_snapshots_of_earlier_turns_make_room_before_a_fork_or_another_conversation():
    node = (world := World(1, kinds=HYBRID)).add_node("w", 50)
    shared = request("s", 64).prompt
    others = [replace(each := request(name, 40), prompt=shared + each.prompt) for name in "ab"]
    for each in others:
        hit(world, node, each)
    text = request("c", 40).prompt
    for _ in range(9):
        _, text = hit(world, node, replace(request("c", 1, 20), prompt=(*text, *[7] * 12)))
    assert len(snapshots(node, text)) < 9  # of the 18 that were made
    assert snapshots(node, others[1].prompt) == [64, 96]


def test_the_users_latest_turn_keeps_its_snapshot_in_a_full_pool_through_rounds_of_calls():
    node = (world := World(1, kinds=HYBRID)).add_node("w", 50)
    for name in "abcdefgh":
        hit(world, node, request(name, 100))
    _, text = hit(world, node, asked := replace(request("u", 70, 20), ends_with_user=True))
    for _ in range(4):
        _, text = hit(world, node, replace(request("t", 1, 20), prompt=(*text, *[7] * 20)))
    assert hit(world, node, replace(asked, prompt=(*asked.prompt, *[8] * 40)))[0] == 64


def test_a_snapshot_that_was_left_behind_and_is_hit_again_counts_as_a_fork():
    node = (world := World(1, kinds=HYBRID)).add_node("w", 99)
    hit(world, node, short := request("s", 99, 1))
    for name in "ab":
        hit(world, node, replace(short, prompt=short.prompt + request(name, 60).prompt))
    last = node.kv_cache.pool.cached[-1][snapshot_name(prefix_hashes(short.prompt)[5])]
    assert not node.kv_cache.pool.is_expired(last)


def test_the_snapshots_of_short_requests_do_not_push_a_long_prompt_out():
    node = (world := World(1, kinds=(Full(), Recurrent(20)))).add_node("w", 200)
    hit(world, node, long := request("long", 200, 1))
    for name in "abcdefghijkl":
        hit(world, node, request(name, 20, 20))
    assert hit(world, node, long)[0] == 192


def test_the_states_for_drafts_are_given_back_when_a_request_waits_for_pages():
    world = World(1, kinds=(Full(), Recurrent(10)), speculate=5, enable_prefix_caching=False)
    node = world.add_node("w", 10)
    node.scheduler.speculator.proposer = MostlyRightDrafts(world, random.Random(0))
    node.engine.add(first := request("a", 5, 120))
    world.run_until(lambda: node.kv_cache.pool.num_used > 60)
    others = [request(name, 5, 100) for name in "bcd"]
    for each in others:
        node.engine.add(each)
    world.run_until(lambda: world.tokens("d"))
    assert len(world.tokens("a")) < 60 and not any(node.scheduler.preemptions.values())
    world.settle()
    for each in (first, *others):
        world.assert_right(each)


def test_a_sequence_needs_only_one_state_if_nothing_is_cached_or_drafted():
    node = (world := World(1, kinds=HYBRID, enable_prefix_caching=False)).add_node("w")
    node.engine.add(request("a", 40, 30))
    world.run_until(lambda: len(world.tokens("a")) == 20)
    assert node.kv_cache.pool.num_used == 4 + 3


def test_a_stream_that_is_preempted_without_swap_space_goes_on_from_its_own_snapshot():
    world = World(1, kinds=HYBRID, swap_space=0, max_num_seqs=1)
    world.add_node("p")
    (decode := world.add_node("d")).engine.add(stream := request("a", 70, 60, source="p"))
    world.run_until(lambda: len(world.tokens("a")) == 30)
    decode.device.history.clear()
    decode.engine.add(request("b", 1, 1, priority=-1))
    world.settle()
    world.assert_right(stream)
    spans = (span for batch in decode.device.history for span in batch.passes[0].spans)
    assert min(span.start for span in spans if span.sequence.request.id == "a") == 96


def greedy(engine, model, prompt, max_tokens=4):
    (outputs,) = local.run(engine, [Request("a", tuple(prompt), SamplingParams(max_tokens, 0))])
    tokens = [each.token.id for each in outputs]
    assert_greedy(model, prompt, tokens, [each.token.logprob for each in outputs])
    return tokens, outputs[0].prefill_stats


@pytest.mark.slow
@pytest.mark.parametrize("degrees", [(1, 2), (2, 1), (1, 4), (4, 2), (4, 4)], ids=str)
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_a_state_passes_between_any_degrees_also_where_ranks_repeat_kv(tmp_path, family, degrees):
    model = save_family(tmp_path, family)
    with split(tmp_path, degrees, kv_tokens=256) as pair:
        for length in (1, 2, 16, 17):
            greedy(pair, model, LONG_PROMPTS[1][:length])


@pytest.mark.slow
def test_a_snapshot_on_a_disk_serves_a_worker_of_another_degree(tmp_path):
    model, prompt = save_family(tmp_path, "qwen3_5_text"), LONG_PROMPTS[0]
    settings = {"kv_disk_path": str(tmp_path / "disk"), "always_load": True, "peer_degrees": (1, 4)}
    for degree, loaded in [(4, 0), (1, 48), (4, 64)]:
        with group(tmp_path, degree, **settings) as stage:
            tokens, stats = greedy(
                engine := stage.create_engine(local.NoPeers()), model, prompt, 18
            )
            local.settle(engine)
        prompt = prompt + tokens
        assert stats.loaded_tokens.disk == loaded


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_dtype": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"quantization": "int8"},
        {"dtype": "bfloat16"},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
def test_a_state_stays_in_float32_beside_low_bits(tmp_path, family, settings):
    """So a hit gives what a cold run does, although both differ from the model in float32."""
    save_family(tmp_path, family)
    with split(tmp_path, kv_tokens=256, **settings) as pair:
        cold, cached = (local.generate(pair, LONG_PROMPTS[:1], max_tokens=20) for _ in range(2))
    assert cold == cached


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_degree_that_does_not_divide_the_recurrent_heads_is_refused(tmp_path, family):
    save_family(tmp_path, family, linear_num_key_heads=1, n_groups=1)
    message = r"1 recurrent key heads; choose one of: 1$"
    with pytest.raises(SetupError, match=message), group(tmp_path, 2):
        pass
