"""`pdloop.Cluster`, as scripts and notebooks use it."""

import asyncio
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pydantic
import pytest

from pdloop import BatchError, Cluster, SamplingParams
from pdloop.api import batch
from pdloop.api.requests import from_prompts
from pdloop.client.blocking import BlockingClient
from tests.support.serving.agents import TOOLS, json_format
from tests.support.serving.cluster import certificate, is_running, until
from tests.support.serving.http import HELLO, chat

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    """Started inside an event loop, with every tier, and room for only a few waiting requests."""
    tiers = {"kv_offloading_size": 0.25, "kv_disk_size": 0.5, "stage": {"always_load": True}}
    tiers["kv_disk_path"] = tmp_path_factory.mktemp("kv")

    async def start():
        return Cluster(
            tiny, dtype="float32", kv_tokens=8192, api_key="k", router={"max_waiting": 12}, **tiers
        )

    with asyncio.run(start()) as running:
        yield running
        assert "num_requests_running" in metrics(running)
    with pytest.raises(RuntimeError, match="closed"):
        running.generate("a")


def metrics(cluster):
    return httpx.get(f"{cluster.url}/metrics", trust_env=False).text


def figure(cluster, name):
    lines = [line for line in metrics(cluster).splitlines() if line.startswith(f"pdloop_{name}{{")]
    return sum(float(line.split()[-1]) for line in lines)


def test_results_come_in_order_and_equal_those_of_the_http_api(cluster, server):
    prompts = ["a long prompt " * 9, [4, 5], np.array([6]), {"prompt_token_ids": (7, 8)}]
    params = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=n) for n in (30, 1, 9, 4)]
    results = cluster.generate(iter(prompts), params)
    assert [result.prompt for result in results] == [prompts[0], None, None, None]
    for result, given, each in zip(results, [prompts[0], [4, 5], [6], [7, 8]], params, strict=True):
        (output,), expected = result.outputs, server.complete(given, max_tokens=each.max_tokens)
        assert result.prompt_token_ids == expected["prompt_token_ids"]
        assert output.logprobs is None
        for name in ("index", "text", "token_ids", "exit_depths", "finish_reason"):
            assert getattr(output, name) == expected[name]
    assert cluster.generate([4, 5], params[1]) == [results[1]]
    assert cluster.generate([]) == []


def test_tiers_are_keywords_and_a_result_tells_what_was_cached_and_loaded(cluster):
    prompt = list(range(100, 140))
    (cold,) = cluster.generate(
        prompt, SamplingParams(temperature=0, ignore_eos=True, max_tokens=40)
    )
    assert cold.num_cached_tokens == 0
    assert cold.outputs[0].loaded_tokens == {"peer": 0, "host": 0, "disk": 0}
    prompt += cold.outputs[0].token_ids
    (loaded,), (warm,) = cluster.generate(prompt, GREEDY), cluster.generate(prompt, GREEDY)
    assert (loaded.num_cached_tokens, sum(loaded.outputs[0].loaded_tokens.values())) == (64, 32)
    assert loaded == warm and not any(warm.outputs[0].loaded_tokens.values())
    *_, middle, last = (part.outputs[0].loaded_tokens for part in cluster.stream(prompt, GREEDY))
    assert (middle, last) == (None, warm.outputs[0].loaded_tokens)
    headers = {"Authorization": "Bearer k"}
    state = httpx.get(f"{cluster.url}/cluster", headers=headers, trust_env=False).json()
    tiers = state["workers"][0]["tiers"]
    assert (tiers["host"]["max_bytes"], tiers["disk"]["max_bytes"]) == (2**28, 2**29)


def test_logprobs_are_keyed_by_token_as_in_vllm(cluster, server):
    params = SamplingParams(n=2, seed=3, logprobs=2, ignore_eos=True)
    ((first, second),) = (result.outputs for result in cluster.generate("abc", params))
    scores = server.complete("abc", temperature=1, seed=3)["logprobs"]["token_logprobs"]
    assert first.cumulative_logprob == pytest.approx(sum(scores), abs=1e-3)
    assert (second.index, second.token_ids == first.token_ids) == (1, False)
    for token, candidates in zip(first.token_ids, first.logprobs, strict=True):
        assert {each.rank for each in candidates.values()} == {1, 2, candidates[token].rank}


def test_a_prompt_or_a_chat_can_be_scored_with_or_without_a_reply(cluster, server):
    scores = server.complete("abc", echo=True, max_tokens=0)["logprobs"]["token_logprobs"]
    params = SamplingParams(max_tokens=0, prompt_logprobs=2, exit_from=1)
    (result,), (chatted,) = cluster.generate("abc", params), cluster.chat(HELLO, params)
    pairs = zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
    assert [each and each[token].logprob for token, each in pairs] == pytest.approx(
        scores, abs=1e-3
    )
    assert (result.prompt_exit_depths, result.outputs[0].token_ids) == ([None, 1, 1], [])
    assert len(chatted.prompt_logprobs) == len(chatted.prompt_token_ids)
    first, second = cluster.stream("abc", SamplingParams(max_tokens=2, prompt_logprobs=0))
    assert (len(first.prompt_logprobs), second.prompt_logprobs) == (3, None)
    with pytest.raises(ValueError, match="exit_from is 1; it must be"):
        cluster.generate(["ab", "a"], params)


def test_chat_takes_one_conversation_or_several_inside_a_running_event_loop(cluster, server):
    async def cell():
        return cluster.chat(HELLO, GREEDY), cluster.chat([HELLO, HELLO * 2], GREEDY)

    (one,), several = asyncio.run(cell())
    (expected,) = chat(server, max_tokens=16, ignore_eos=True).json()["choices"]
    assert one.outputs[0].text == expected["message"]["content"]
    assert several[0] == one != several[1]


@pytest.mark.parametrize("prompt", ["héllo", [1, 2], HELLO], ids=str)
def test_a_stream_joins_to_the_whole_result(cluster, prompt):
    (whole,) = (cluster.chat if prompt is HELLO else cluster.generate)(prompt, GREEDY)
    parts = list(cluster.stream(prompt, GREEDY))
    assert "".join(part.outputs[0].text for part in parts) == whole.outputs[0].text
    assert [part.outputs[0].finish_reason for part in parts] == [None] * 15 + ["length"]
    assert parts[-1].prompt_token_ids == whole.prompt_token_ids


def test_dropping_a_stream_or_interrupting_a_batch_aborts_it_and_the_cluster_goes_on(cluster):
    before = figure(cluster, "generation_tokens_total")
    next(cluster.stream("a", ENDLESS))
    until(lambda: figure(cluster, "num_requests_running") == 0)

    def interrupt():
        until(lambda: figure(cluster, "num_requests_running") == 2)
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        cluster.generate(["a", "b"], ENDLESS)
    signal.signal(signal.SIGINT, handler)
    until(lambda: figure(cluster, "num_requests_running") == 0)
    assert figure(cluster, "generation_tokens_total") - before < 8191
    assert cluster.generate("a", GREEDY)


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["a"] * 30 + ["x" * 9000], None, "prompt 30: .* maximum context length is 8192"),
        (["a", ""], None, "prompt 1: the prompt is empty"),
        (["a", [-1]], None, "prompt 1: .* vocabulary"),
        (["a", 5], None, "prompt 1 cannot be of type int"),
        (["a", b"b"], None, "prompt 1 cannot be of type bytes"),
        (["a", ["b"]], None, "prompt 1: .* token ids"),
        (["a", "b"], [GREEDY], "2 prompts but 1 params"),
        ("a", {"temperature": 0}, "params cannot be of type dict"),
        (["a", "b"], [GREEDY, SamplingParams(top_p=2)], "prompt 1: top_p"),
        ("a", SamplingParams(temperature=float("nan")), "temperature cannot be sent"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_prompt_raises_before_any_runs(cluster, prompts, params, message):
    before = figure(cluster, "prompt_tokens_total")
    with pytest.raises(ValueError, match=message):
        cluster.generate(prompts, params)
    assert figure(cluster, "prompt_tokens_total") == before


def test_a_batch_larger_than_the_queue_is_fed_in_and_shows_a_bar(cluster, capsys, monkeypatch):
    monkeypatch.setattr(batch, "_BAR_AFTER_S", 0)
    prompts = [[token] for token in range(60)]
    results = cluster.generate(prompts, SamplingParams(max_tokens=2, n=2))
    assert [result.prompt_token_ids for result in results] == prompts
    assert "60/60" in capsys.readouterr().err.partition("generating")[2]
    cluster.generate("a", use_tqdm=False)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_the_error_of_a_batch_carries_the_results_of_all_other_requests(cluster, monkeypatch, kind):
    async def fetch(path, body):
        if body["prompt"] in (["b"], ["d"]) and not path.endswith("/check"):
            raise kind("it broke")
        return await real_fetch(path, body)

    real_fetch, (a, c, e) = cluster._client.fetch, cluster.generate(list("ace"), GREEDY)
    monkeypatch.setattr(cluster._client, "fetch", fetch)
    monkeypatch.setattr(cluster, "_window", 2)  # so that some are unsent when the first fails
    with pytest.raises(BatchError, match=r"prompt 1: it broke \(2 of 5 failed") as raised:
        cluster.generate(list("abcde"), GREEDY)
    error = pickle.loads(pickle.dumps(raised.value))  # as from a pool of processes
    assert error.results == [a, None, c, None, e]
    assert {at: type(each) for at, each in error.errors.items()} == {1: kind, 3: kind}


def test_a_batch_that_is_cut_short_by_closing_keeps_what_it_has(cluster, monkeypatch):
    async def fetch(path, body):
        if body["prompt"] == ["b"]:
            threading.Thread(target=client.close).start()
            await asyncio.Event().wait()
        return await real_fetch(path, body)

    client = BlockingClient(cluster.url, "k")
    real_fetch = client.fetch
    monkeypatch.setattr(client, "fetch", fetch)
    with pytest.raises(BatchError, match="prompt 1: the cluster has been closed") as raised:
        batch.RequestBatch(client, from_prompts(list("abc"), GREEDY), show_progress=False).run(
            window=1
        )
    assert raised.value.results == [*cluster.generate("a", GREEDY), None, None]


def test_a_bad_setting_raises_and_names_the_nearest(tiny):
    with pytest.raises(ValueError, match="the nearest is 'prefill'"):
        Cluster(tiny, prefil=2)


SCRIPT = """
import os, sys, time
from pdloop import Cluster, SamplingParams

cluster = Cluster(sys.argv[1], both=1, dtype="float", kv_tokens=64, trust_remote_code=True)
(result,) = cluster.generate("a", sampling_params=SamplingParams(max_tokens=3, ignore_eos=True))
print(len(result.outputs[0].token_ids), flush=True)
if not os.fork():
    try:
        cluster.generate("a")
    except RuntimeError as error:
        print(os.getpid(), error, flush=True)
input()
"""


def test_a_script_beside_a_router_module_works_and_its_cluster_ends_with_it_despite_a_fork(
    tiny, tmp_path
):
    for name in ("router", "stage", "pd", "transport"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pipes["env"] = os.environ | {"PYTHONPATH": "."}
    with subprocess.Popen([sys.executable, "script.py", tiny], cwd=tmp_path, **pipes) as script:
        assert script.stdout.readline() == "3\n"
        forked, error = script.stdout.readline().split(maxsplit=1)
        assert "cannot be used after a fork" in error
        pids = {child.pid for child in psutil.Process(script.pid).children(recursive=True)}
        script.kill()
        assert len(pids) == 4
        until(lambda: list(filter(is_running, pids)) == [int(forked)])


def test_closing_a_cluster_with_tls_ends_the_calls_of_other_threads_with_a_clear_error(
    tiny, tmp_path
):
    tls = dict(zip(("ssl_certfile", "ssl_keyfile"), certificate(tmp_path), strict=True))
    cluster = Cluster(tiny, both=1, dtype="float32", kv_tokens=8192, api_key=["a", "b"], **tls)
    with cluster, ThreadPoolExecutor() as pool:
        next(stream := cluster.stream("a", sampling_params=ENDLESS))
        calls = [pool.submit(cluster.generate, ["a"] * 50, ENDLESS), pool.submit(list, stream)]
        cluster.chat(HELLO, sampling_params=SamplingParams(priority=-1))
        cluster.close()
        for call in calls:
            with pytest.raises(RuntimeError, match="the cluster has been closed"):
                call.result()


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4)
    is_cat: bool


def test_a_reply_fits_a_pydantic_class_or_a_schema(cluster):
    for wanted in (Pet, Pet.model_json_schema(), json_format(Pet.model_json_schema())):
        params = SamplingParams(max_tokens=99, seed=1, response_format=wanted)
        for (result,) in (cluster.chat(HELLO, params), cluster.generate("a", params)):
            Pet.model_validate_json(result.outputs[0].text)
    (result,) = cluster.generate("a", SamplingParams(structured_outputs={"choice": ["b"]}))
    assert result.outputs[0].text == "b"
    with pytest.raises(ValueError, match="Pydantic has no schema"):
        cluster.generate("a", SamplingParams(response_format=Cluster))
    (result,) = cluster.generate("a", SamplingParams(seed=1, response_format=tuple[bool]))
    assert json.loads(result.outputs[0].text) in ([True], [False])


def test_the_default_limit_does_not_cut_off_a_format_or_a_call(cluster):
    wanted = {"choice": [text := "q" * 60]}
    (whole,), (cut,) = (
        cluster.generate("a", SamplingParams(structured_outputs=wanted, **limit))
        for limit in ({}, {"max_tokens": 16})
    )
    assert (whole.outputs[0].text, cut.outputs[0].finish_reason) == (text, "length")
    options = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    assert cluster.chat(HELLO, **options)[0].outputs[0].finish_reason == "tool_calls"


def test_a_call_comes_whole_or_in_parts_and_can_be_sent_back(cluster):
    params = SamplingParams(max_tokens=200, temperature=0)
    options = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    (first,) = cluster.chat(HELLO, params, **options)
    (call,) = first.outputs[0].tool_calls
    assert (call.name, first.outputs[0].finish_reason) == ("weather", "tool_calls")
    parts = [c for r in cluster.stream(HELLO, params, **options) for c in r.outputs[0].tool_calls]
    assert (parts[0].name, "".join(part.arguments for part in parts)) == (call.name, call.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    (second,) = cluster.chat([*HELLO, first.outputs[0].message, result], params, **options)
    assert len(second.prompt_token_ids) > len(first.prompt_token_ids) + len(call.arguments)
    with pytest.raises(TypeError, match="temperature"):
        cluster.chat(HELLO, temperature=0)
