"""Cache groups, and the pages that windows free, on a fake device and with real models."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from pd.handoff.messages import Commit
from stage.api import PAGE_TOKENS, Request, SamplingParams, Token, prefix_hashes
from stage.cache.groups import CacheGroups
from stage.cache.kinds import Full, Window
from stage.cache.layout import pages_for
from stage.layers.attention import FULL, SLIDING, LayerAttention
from stage.models.dense.gemma import Gemma3Text
from stage.scheduler.batch import CodaPurpose, PassResult
from tests.support.engines import local
from tests.support.engines.simulation import World, request
from tests.support.models import checkpoints, families, looped

GEMMA_3_27B = {"num_hidden_layers": 62, "sliding_window": 1024, "head_dim": 128}
MIXED = Full(), Window(32)
TOKEN = Token(1, 1, 0.0)


@pytest.mark.parametrize(
    ("full", "windowed", "layers_per_page", "groups"),
    [(30, 0, 30, 1), (0, 32, 32, 1), (12, 12, 12, 2), (4, 22, 4, 7), (10, 52, 5, 13), (2, 1, 1, 3)],
)
def test_layers_are_grouped_in_the_largest_pages_that_waste_little(
    full, windowed, layers_per_page, groups
):
    layers = [Window(8)] * windowed + [Full()] * full
    made = CacheGroups.of(layers)
    assert (made.layers_per_page, len(made)) == (layers_per_page, groups)
    assert [made.kinds[place.group] for place in made.places] == layers
    assert len(set(made.places)) == len(layers)
    assert all(place.layer < layers_per_page for place in made.places)
    assert made.kinds[0] == layers[-1]


@pytest.mark.parametrize(
    ("parts", "per_page"),
    [(("wwwf" * 2, "wwwf" * 5, "wwwf" * 2), (2, 5, 2)), (("f", "ww", ""), (1, 2, 0))],
)
def test_each_layer_of_a_prelude_and_a_coda_gets_a_place_in_a_group_of_its_kind(parts, per_page):
    prelude, loop, coda = ([MIXED[letter == "w"] for letter in part] for part in parts)
    made = CacheGroups.of(loop, prelude, coda)
    assert (made.prelude_per_page, made.layers_per_page, made.coda_per_page) == per_page
    assert made.kinds[0] == Full()
    places = iter(made.places)
    for part, room in zip((prelude, loop, coda), per_page, strict=True):
        own = [next(places) for _ in part]
        assert [made.kinds[place.group] for place in own] == part
        assert len(set(own)) == len(part) and all(place.layer < room for place in own)


@pytest.mark.parametrize(
    ("full", "windowed", "hit"),
    [
        (range(8), range(8), 8),
        (range(8), [6, 7], 8),
        (range(8), [2, 3, 7], 4),
        (range(5), [1, 2, 4, 5, 6, 7], 3),
        (range(8), [0], 1),
        (range(1, 8), range(8), 0),
    ],
)
def test_a_hit_is_the_longest_that_every_group_accepts(full, windowed, hit):
    hashes = prefix_hashes(range(8 * PAGE_TOKENS))
    cached = [{hashes[entry] for entry in entries} for entries in (full, windowed)]
    assert CacheGroups(MIXED).longest_hit(hashes, cached) == hit


def test_a_chain_of_hashes_can_be_extended_from_its_last_link():
    whole = prefix_hashes(range(80))
    assert prefix_hashes(range(32, 80), parent=whole[1]) == whole[2:]


def test_gemma_3_27b_holds_and_moves_under_a_quarter_of_a_long_prompt():
    groups, tokens = Gemma3Text.read_config(GEMMA_3_27B).cache_groups, 32_000
    world = World(1, kinds=groups.kinds, max_num_batched_tokens=2048, max_num_seqs=1)
    prefill, decode = nodes = [world.add_node(name, pages_for(tokens) + 4) for name in "pd"]
    for node in nodes:  # only the pages matter here
        node.device._run = lambda each, _: PassResult(
            tokens=[[TOKEN] if each.purpose is CodaPurpose.OUTPUT else [] for _ in each.spans]
        )
    decode.engine.add(request("a", tokens, 40, source="p"))
    held = []
    while not world.is_empty():
        world.turn()
        held += (node.kv_cache.pool.num_used for node in (prefill, decode))
    (commit,) = (message for message in world.sent if isinstance(message, Commit))
    assert len(world.tokens("a")) == 40
    for pages in (len(commit.pages), max(held)):
        assert pages * groups.layers_per_page <= pages_for(tokens) * 62 / 4


def test_an_import_shares_a_cached_prefix_though_the_window_at_its_end_is_not_cached():
    world = World(1, kinds=MIXED)
    world.add_node("p", 32)
    decode, first = world.add_node("d", 32), request("a", 320, source="p")
    second = replace(first, id="b", prompt=first.prompt[:160] + first.prompt[:160][::-1])
    for each in (first, second):
        decode.engine.add(each)
        world.settle()
    world.assert_right(first, second)
    stats = world.outputs["b"][0].prefill_stats
    assert (stats.cached_tokens, stats.transferred_tokens) == (160, 160)


def test_prompts_run_side_by_side_that_would_not_fit_without_their_windows():
    world = World(1, kinds=(Window(32),), max_num_batched_tokens=32)
    node, requests = world.add_node("w", 20), [request(name, 280, 40) for name in "abc"]
    for each in requests:
        node.engine.add(each)
    world.run_until(lambda: len(node.queues.running) == 3)
    world.settle()
    world.assert_right(*requests)
    assert not any(node.preemptions.values())


def test_a_prompt_that_is_computed_again_for_want_of_its_window_is_cached_afresh():
    world = World(1, kinds=MIXED, max_num_batched_tokens=32)
    node, prompt = world.add_node("w", 32), request("a", 170)
    pool = node.kv_cache.pool

    def cached_tokens(name):
        node.engine.add(replace(prompt, id=name))
        world.settle()
        return world.outputs[name][0].prefill_stats.cached_tokens

    def evict(pages):
        pool.free(pool.allocate(pool.total - sum(map(len, pool.cached)) + pages))

    assert cached_tokens("first") == 0
    evict(12)  # all pages of the window, which leaves most of the others
    assert cached_tokens("second") == 0
    evict(2)
    assert cached_tokens("third") == 160


def test_streams_that_only_trade_pages_do_not_have_the_waiting_queue_scanned():
    world = World(1, kinds=(Window(32),))
    node = world.add_node("w", 32)
    for n in range(4):
        node.engine.add(request(chr(97 + n), 48 + 4 * n, 300))
    world.run_until(lambda: len(world.tokens("d")) == 40)
    node.engine.add(request("z", 450))
    with patch.object(node.kv_cache, "plan", wraps=node.kv_cache.plan) as plan:
        world.run_until(lambda: len(world.tokens("d")) == 200)
    assert node.queues.waiting and plan.call_count <= 4


def test_a_waiting_prompt_takes_the_pages_that_a_window_has_left_behind():
    world = World(1, kinds=(Window(32),), enable_prefix_caching=False)
    node = world.add_node("w", 20)
    for name in "ab":
        node.engine.add(request(name, 200, 100))
    world.run_until(lambda: world.tokens("b"))
    assert len(world.tokens("a")) < 10


def test_the_time_allowed_for_a_swap_does_not_grow_with_the_number_of_groups():
    def allowed_s(groups):
        node = World(1, kinds=(Full(),) * groups).add_node("w")
        node.kv_cache.pool.allocate(8 * groups)
        return node.engine.expected_step_s

    assert allowed_s(4) == pytest.approx(allowed_s(1))


def spoil_freed_pages(stage, engine):
    """Fill each page with NaN as it is given out again, which a read behind a window would show."""
    pool = engine.scheduler.kv_cache.pool
    allocate = pool.allocate

    def spoiling(count):
        stage.buffers.kv.pages[pages := allocate(count)] = torch.nan
        return pages

    pool.allocate = spoiling


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("family", ["mistral", "qwen2", "gemma3_text"])
def test_a_text_of_four_windows_is_right_when_sent_again_at_any_length(tmp_path, family, kernels):
    layers = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
    model = families.save_family(tmp_path, family, **({} if family == "mistral" else layers))
    stage = local.load(tmp_path, kernels=kernels, kv_tokens=160, max_num_batched_tokens=20)
    engine, params = stage.create_engine(local.NoPeers()), SamplingParams(6, temperature=0)
    spoil_freed_pages(stage, engine)
    pool, prompt, held = engine.scheduler.kv_cache.pool, families.PROMPTS[2], []
    engine.add(Request("long", tuple(prompt), replace(params, max_tokens=110)))
    text = list(prompt)
    while engine.requests:
        text += (output.token.id for output in engine.step())
        held.append(pool.num_used)
    assert max(held) <= (4 if family == "mistral" else pages_for(len(text)) + 2 * 4)

    hits = []
    for turn, length in enumerate([127, 127, 113, 112, 65, 33, 17, 127, 97]):
        if turn == 7:
            local.generate(engine, [[9] * 50], max_tokens=2)  # which evicts some of the text
        (outputs,) = local.run(engine, [Request("cut", tuple(text[:length]), params)])
        tokens, logprobs = zip(
            *((each.token.id, each.token.logprob) for each in outputs), strict=True
        )
        checkpoints.assert_greedy(model, text[:length], list(tokens), list(logprobs))
        hits.append(outputs[0].prefill_stats.cached_tokens)
    assert hits[:3] == [112, 112, 112]


def test_a_token_that_exits_early_fills_the_loops_that_it_skips_in_every_group(tmp_path):
    folder = looped.save_looped(tmp_path, "ouro")
    windows = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    stage = local.load(folder, hf_overrides=windows)
    with patch.object(LayerAttention, "cache_kind", Full()):
        whole = local.load(folder, hf_overrides=windows)
    assert len(stage.profile.groups) > len(whole.profile.groups) == 1
    spoil_freed_pages(stage, engine := stage.create_engine(local.NoPeers()))
    ours, theirs = (
        local.generate(each, families.PROMPTS, max_tokens=40, exit_threshold=0.6, min_loops=1)
        for each in (engine, whole.create_engine(local.NoPeers()))
    )
    assert len({token.depth for tokens in ours for token in tokens}) > 1
    assert ours == theirs


@pytest.mark.parametrize(("max_model_len", "is_logged"), [(None, True), (64, False)])
def test_the_log_says_when_a_small_pool_lowers_the_context(tiny, caplog, max_model_len, is_logged):
    caplog.set_level("INFO")
    assert local.load(tiny, kv_tokens=64, max_model_len=max_model_len).max_model_len == 64
    assert ("the KV pool holds 64 tokens" in caplog.text) == is_logged
