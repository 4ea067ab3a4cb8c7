"""A real cluster computes each token of a conversation once."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import local
from tests.support.models.checkpoints import VOCAB
from tests.support.serving import cluster
from tests.support.serving.cluster import until
from tests.support.serving.faulty import MIDWAY, faulty, holding
from tests.support.serving.http import COMPLETIONS, joined, streamed

pytestmark = pytest.mark.slow

OPTIONS = "--dtype", "float32", "--set", "stage.always_load=true"


def text(seed, length):
    return random.Random(seed).choices(range(3, VOCAB), k=length)


@pytest.fixture(scope="module")
def cold(tiny):
    engine = local.load(tiny, enable_prefix_caching=False).create_engine(local.NoPeers())
    return lambda prompt, n: [each.id for each in local.generate(engine, [prompt], max_tokens=n)[0]]


def turn(server, cold, prompt, max_tokens=20):
    """Return the prompt with its reply, its cached tokens, and those of them that were loaded."""
    reply = server.post(prompt, max_tokens=max_tokens).json()
    (choice,) = reply["choices"]
    assert choice["token_ids"] == cold(prompt, max_tokens) and not choice["pdloop"]["resumes"]
    loaded = {of: tokens for of, tokens in choice["pdloop"]["loaded_tokens"].items() if tokens}
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [*prompt, *choice["token_ids"]], cached, loaded


def test_turns_come_from_a_peer_from_host_memory_and_after_a_restart_from_the_disk(
    tiny, cold, tmp_path
):
    options = *OPTIONS, "--kv-tokens", 256, "--kv-disk-path", tmp_path, "--prefill-tp", 2
    with cluster.serve(tiny, *options, "--kv-offloading-size", 0.01, "--routers", 2) as server:
        assert server.http.post("/reset_prefix_cache").is_success  # whose epoch must last too
        first, *_ = turn(server, cold, text(1, 100), 40)
        second, *hit = turn(server, cold, [*first, 7])
        assert hit == [128, {"peer": 32}]
        turn(server, cold, text(2, 250), 6)  # which fills both pools
        third, *hit = turn(server, cold, [*second, 7])
        assert hit == [160, {"host": 128, "disk": 32}]
    with cluster.serve(tiny, *options) as server:
        fourth, *hit = turn(server, cold, [*third, 7])
        assert hit == [176, {"disk": 176}]
        assert server.http.post("/reset_prefix_cache").is_success
        assert turn(server, cold, fourth)[1:] == (0, {})


def test_a_third_is_reused_of_conversations_that_need_more_than_all_the_pools(tiny, cold):
    """Twelve of 256 tokens take turns on two pools of 1,024."""
    with cluster.serve(tiny, *OPTIONS, "--kv-tokens", 1024) as server:
        texts, reusable, reused = [text(seed, 200) for seed in range(12)], 0, 0
        for number in range(10):
            for at, prompt in enumerate(texts):
                texts[at], cached, _ = turn(server, cold, [*prompt, 7, 8], 4)
                reusable, reused = reusable + bool(number) * len(prompt), reused + cached
    assert reused > reusable / 3


def test_a_drained_workers_stream_takes_its_kv_along(tiny, cold, tmp_path):
    with faulty(tiny, tmp_path, *OPTIONS) as server, ThreadPoolExecutor() as pool:
        body = cluster.GREEDY | MIDWAY | {"prompt": text(1, 500), "max_tokens": 100}
        with holding(server, "stream") as wait_until_held:
            stream = pool.submit(streamed, server, COMPLETIONS, body)
            wait_until_held()
            until(lambda: server.count("generation_tokens") >= 19)
            scaled = pool.submit(server.scale, decode=0)
            until(lambda: server.workers("decode")[0]["state"] == "draining")
        (choice,), (kept,) = joined(stream.result()), scaled.result()
        assert choice["token_ids"] == cold(body["prompt"], 100)
        assert choice["pdloop"]["decode"] == kept["id"]
        until(lambda: server.count("transfer_bytes", worker=kept["id"]))  # the reply's page


def test_conversations_in_turn_spread_over_the_workers_and_a_new_key_finds_none(
    tiny, cold, tmp_path
):
    options = *OPTIONS, "--kv-tokens", 800, "--kv-disk-path", tmp_path
    with cluster.serve(tiny, *options, "--both", 3, "--api-key", cluster.KEY) as server:
        texts = [turn(server, cold, text(seed, 290), 4)[0] for seed in range(4)]
        assert [turn(server, cold, [*each, 7], 4)[1:] for each in texts] == [(288, {})] * 4
    with cluster.serve(tiny, *options, "--both", 1, "--api-key", "new", cluster.KEY) as server:
        body = {"prompt": texts[0], "max_tokens": 1}
        reply = server.http.post(
            "/v1/completions", json=body, headers={"Authorization": "Bearer new"}
        )
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert turn(server, cold, texts[0], 1)[1:] == (288, {"disk": 288})

        shutil.rmtree(tmp_path)
        tmp_path.touch()  # a disk that has failed keeps no worker from being replaced
        server.kill(*server.workers())
        server.wait_until_whole()
        assert turn(server, cold, texts[0], 1)[1:] == (0, {})
