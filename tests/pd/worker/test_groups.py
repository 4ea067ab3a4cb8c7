"""Clusters whose workers are groups of real processes, on gloo and NIXL."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

from tests.pd.control.test_failures import DIGITS, assert_same, reply
from tests.support.engines import local
from tests.support.models import checkpoints
from tests.support.models.families import LONG_PROMPTS, save_family
from tests.support.models.quantized import WAYS, save_quantized
from tests.support.serving.cluster import SERVE, at_once, is_running, serve, until
from tests.support.serving.faulty import faulty, holding

pytestmark = pytest.mark.slow

OPTIONS = ["--dtype", "float32", "--kv-tokens", 1024, "--max-num-batched-tokens", 48]
KINDS = {"temperature": 0}, {"temperature": 0.9, "top_p": 0.9, "seed": 3}
TOKENS = 6


def with_degrees(prefill, decode):
    return "--prefill-tp", prefill, "--decode-tp", decode


def assert_like_one_rank(server, folder, prompts, settings=None, **fields):
    """Greedy and then seeded, so the second of each prompt finds its prefix cached."""
    engine = local.load(folder, **settings or {}).create_engine(local.NoPeers())
    for kind in KINDS:
        given = {"max_tokens": TOKENS, **kind, **fields}
        choices = at_once(lambda prompt, given=given: server.complete(prompt, **given), prompts)
        expected = local.generate(engine, prompts, **given)
        for prompt, choice, tokens in zip(prompts, choices, expected, strict=True):
            assert choice["token_ids"] == [token.id for token in tokens]
            assert choice.get("exit_depths") in (None, [token.depth for token in tokens])
            cached = 0 if kind is KINDS[0] else (len(prompt) - 1) // 16 * 16
            assert choice["pdloop"]["transferred_tokens"] == len(prompt) - cached


@pytest.mark.parametrize("degrees", [(1, 4), (4, 1)], ids=str)
def test_each_of_two_kv_heads_reaches_the_ranks_that_need_it(tiny, degrees):
    with serve(tiny, *OPTIONS, *with_degrees(*degrees)) as server:
        assert [len(worker["pids"]) for worker in server.workers()] == list(degrees)
        assert all(worker["pid"] == worker["pids"][0] for worker in server.workers())
        assert_like_one_rank(server, tiny, [[5], *LONG_PROMPTS])
        assert ("5 ranks share" in server.log) == (len(os.sched_getaffinity(0)) < 5)


def test_int4_experts_with_8_bit_kv_and_a_schema_and_scaling_between_degrees(tmp_path):
    save_family(tmp_path / "plain", "qwen3_moe", moe_intermediate_size=32)
    folder, _ = save_quantized(tmp_path / "plain", tmp_path, WAYS["awq"])
    schema = DIGITS | {"minItems": 3, "maxItems": 3}
    with serve(folder, *OPTIONS, "--kv-cache-dtype", "int8", *with_degrees(1, 2)) as server:

        def constrained():
            return server.complete("a", guided_json=schema, max_tokens=40, **KINDS[1])["text"]

        assert_like_one_rank(server, folder, LONG_PROMPTS, {"kv_cache_dtype": "int8"})
        jsonschema.validate(json.loads(text := constrained()), schema)
        first, second = server.workers()
        assert "gloo" in threads(second["pid"]) and "gloo" not in threads(first["pid"])
        (worker,) = server.scale(
            prefill=0, decode=0, both=1
        )  # only the one of degree 1 can be that
        assert worker["pids"] == first["pids"] and not any(map(is_running, second["pids"]))
        assert constrained() == text


def threads(pid):
    return "".join(each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/comm"))


@pytest.mark.parametrize(
    ("name", "degrees", "exits"),
    [
        ("ouro-tiny", (2, 4), {"exit_threshold": 0.5, "min_loops": 1}),
        ("nanbeige-tiny", (2, 1), {"max_loops": 1, "min_loops": 1}),
        ("huginn-tiny", (3, 3), {"max_loops": 3}),
    ],
)
def test_a_looped_checkpoint_with_early_exits_gives_the_tokens_of_one_rank(name, degrees, exits):
    folder = checkpoints.shared(name)
    prompts = [case["prompt"] for case in checkpoints.expected_cases(folder)[2:5]]
    with serve(folder, *OPTIONS, *with_degrees(*degrees)) as server:
        assert_like_one_rank(server, folder, prompts, **exits)


def test_a_degree_that_does_not_divide_is_refused_before_any_rank_starts(tiny):
    command = [*SERVE, str(tiny), "--port", "0", "--device", "cpu", "-tp", "64"]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert "degree of 64 does not divide" in line and line.endswith("choose one of: 1, 2, 4")


@pytest.fixture(scope="module")
def two_by_two(tiny, tmp_path_factory):
    settings = {"router.worker_timeout_s": 4, "cluster.restart_backoff_s": 0}
    with faulty(tiny, tmp_path_factory.mktemp("f"), "-tp", 2, **settings) as server:
        assert_like_one_rank(server, tiny, LONG_PROMPTS)
        yield server


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(
    ("moment", "role"), [("prompt", "prefill"), ("read", "decode"), ("stream", "decode")]
)
def test_a_stream_outlives_a_second_rank_and_the_whole_group_is_replaced(
    two_by_two, moment, role, how
):
    server = two_by_two
    expected, (victim,) = reply(server, max_tokens=30), server.workers(role)
    with ThreadPoolExecutor(1) as pool, holding(server, moment) as wait_until_held:
        disturbed = pool.submit(reply, server, max_tokens=30)
        wait_until_held()
        server.kill({"pid": victim["pids"][1]}, how)
    assert_same([disturbed.result()], [expected])
    assert disturbed.result()[1] >= 1
    server.wait_until_whole()
    assert not any(map(is_running, victim["pids"]))
    if how == signal.SIGSTOP:
        assert f"{victim['id']} is down: on rank 1, it has been frozen" in server.log
    until(lambda: server.complete([1, 2], max_tokens=1)["pdloop"]["transferred_tokens"])
    server.assert_nothing_held()
