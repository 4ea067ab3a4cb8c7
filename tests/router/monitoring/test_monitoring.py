"""Metrics and traces of real clusters."""

import math
import re
from collections import Counter, defaultdict
from functools import partial
from itertools import accumulate, pairwise

import pytest

from tests.support.serving.cluster import serve, stopped, until
from tests.support.serving.http import HELLO, ids


@pytest.mark.parametrize(
    ("path", "body", "prefix"),
    [
        ("completions", {"prompt": "a", "max_tokens": 1}, "cmpl-"),
        ("chat/completions", {"messages": HELLO, "max_tokens": 1}, "chatcmpl-"),
        ("messages", {"messages": HELLO, "max_tokens": 1}, "msg_"),
        ("responses", {"input": HELLO, "max_output_tokens": 1}, "resp_"),
    ],
)
def test_the_log_has_the_id_that_the_client_got(server, path, body, prefix):
    name = server.http.post(f"/v1/{path}", json=body).json()["id"]
    assert name.startswith(prefix)
    until(lambda: f"reply_id={name} " in server.log)


def test_a_request_that_two_workers_share_is_counted_once(server):
    phases = [
        f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "transfer", "decode")
    ]
    once = ["time_to_first_token_seconds", "e2e_request_latency_seconds", *phases]
    expected = {f"{name}_count": 2 for name in once} | {
        "request_success_total": 2,
        "prompt_tokens_total": 80,
        "request_prompt_tokens_sum": 80,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 10,
        "request_generation_tokens_sum": 10,
        "inter_token_latency_seconds_count": 8,
        "exit_depth_sum": 10,
        "resumes_total": 0,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
    }
    before = server.samples()
    for _ in range(2):
        server.complete(list(range(200, 240)), max_tokens=5)
    added = {name: value - before[name] for name, value in server.samples().items()}
    assert {name: added[name] for name in expected} == expected
    seconds = [added[f"{name}_sum"] for name in phases]
    assert min(seconds) > 0
    assert sum(seconds[:3]) == pytest.approx(added["time_to_first_token_seconds_sum"])
    assert sum(seconds) == pytest.approx(added["e2e_request_latency_seconds_sum"])
    assert seconds[3] == pytest.approx(added["inter_token_latency_seconds_sum"])
    until(lambda: server.count("transfer_bytes") > before["transfer_bytes_total"])


def test_a_stop_string_counts_as_a_stop_and_not_as_an_abort(server):
    def endings():
        return [server.count("request_success", finished_reason=r) for r in ("stop", "abort")]

    stops, aborts = endings()
    server.complete("a", logit_bias={ids(server, "x")[0]: 100}, stop="xx", max_tokens=999)
    assert endings() == [stops + 1, aborts]


def test_gauges_show_a_running_stream_on_its_worker(server):
    with server.stream([1] * 64, max_tokens=8000):
        until(lambda: server.sample("kv_pages_used", role="decode") > 5)
        with stopped(server, "decode"):
            until(lambda: server.sample("num_requests_running", model_name="tiny") == 1)
            assert 0 < server.sample("kv_cache_usage_perc", role="decode") < 1
            assert (server.sample("kv_pages"), server.sample("worker_up")) == (1024, 2)


@pytest.mark.slow
def test_metrics_the_log_and_the_status_agree_with_replies_on_where_tokens_came_from(
    tiny, tmp_path
):
    options = "--kv-tokens", 256, "--kv-offloading-size", 2**-7, "--kv-disk-path", tmp_path
    with serve(tiny, *options, "--routers", 2, "--set", "stage.always_load=true") as server:
        server.http.headers["Connection"] = "close"  # so that either router may answer
        expected, loads = Counter(), {}

        def turn(prompt, max_tokens, n=1):
            reply = server.post(prompt, max_tokens=max_tokens, n=n).json()
            loads[reply["id"]] = loaded = reply["choices"][0]["pdloop"]["loaded_tokens"]
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            pool = cached - sum(loaded.values())
            expected.update(loaded, computed=len(prompt) - cached, pool=pool)
            return [*prompt, *reply["choices"][0]["token_ids"], 7]

        second = turn(turn([*range(3, 103)], 40), 20)
        turn([*range(252, 2, -1)], 6)  # which fills both pools
        turn(second, 4, n=2)
        assert len(+expected) == 5
        counted = partial(server.count, "prompt_tokens_by_source")
        assert {origin: counted(origin=origin) for origin in expected} == expected
        sources = "local_compute", "local_cache_hit", "external_kv_transfer"
        coarse = [
            expected["computed"],
            expected["pool"],
            sum(map(Counter, loads.values()), Counter()).total(),
        ]
        assert [counted(source=source) for source in sources] == coarse
        assert server.count("prefix_cache_hits") == sum(coarse[1:])
        status = server.http.get("/internal/status").json()
        assert status["prompt_tokens"] == expected
        listed = {each["id"]: each["loaded_tokens"] for each in status["requests"]}
        for name, loaded in loads.items():
            line = until(lambda name=name: re.search(f"reply_id={name} .*\n", server.log))[0]
            logged = {of: int(n) for of, n in re.findall(r"loaded_tokens_(\w+)=(\d+)", line)}
            assert (logged, listed[f"{name}-0"]) == (+Counter(loaded), loaded)

        def gauges(worker, tier):
            samples = server.samples(worker=worker["id"], tier=tier)
            return {name: samples[f"kv_tier_{name}"] for name in ("used_bytes", "max_bytes")}

        def are_settled():
            workers, stored = (
                server.workers(),
                sum(math.ceil(f.stat().st_size / 4096) * 4096 for f in tmp_path.rglob("*.kv")),
            )
            agree = all(
                gauges(w, tier) == usage for w in workers for tier, usage in w["tiers"].items()
            )
            return agree and max(w["tiers"]["disk"]["used_bytes"] for w in workers) == stored

        until(are_settled)
        for tiers in (worker["tiers"] for worker in server.workers()):
            assert (tiers["host"]["max_bytes"], tiers["disk"]["max_bytes"]) == (2**23, 2**34)
            assert 0 < tiers["pool"]["used_bytes"] <= tiers["pool"]["max_bytes"]
            assert tiers["pool"]["max_bytes"] < tiers["host"]["used_bytes"]


@pytest.mark.slow
def test_exit_depths_and_drafts_are_counted(guarded):
    before = guarded.samples()
    depths = guarded.complete("abc", exit_threshold=0.7, min_loops=1)["exit_depths"]
    assert guarded.sample("exit_depth_sum") - before["exit_depth_sum"] == sum(depths) < 4 * 16
    name = "spec_decode_num_accepted_tokens"
    # Wrong drafts in earlier tests may have switched drafting off for a while.
    greedy = partial(guarded.complete, "abc", max_tokens=60, repetition_penalty=1)
    until(lambda: greedy() and guarded.count(name) > before[f"{name}_total"])


def test_a_trace_has_each_workers_steps_inside_the_phases_of_their_request(server):
    name = server.post([*range(50, 150)], max_tokens=4, echo=True).json()["id"]
    events = server.http.get("/debug/trace").json()["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[names[event["pid"]], event["args"].get("id")].append(event)
    for track in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(track))

    queue, prefill, transfer, decode = phases = tracks["router", f"{name}-0"]
    assert [phase["name"] for phase in phases] == ["queue", "prefill", "transfer", "decode"]

    def steps(worker, work, first, last):
        return [
            step["args"]
            for step in tracks[worker, None]
            if step["name"] == work and first["ts"] < step["ts"] < last["ts"] + last["dur"]
        ]

    chunks = steps("prefill-0", "PROMPT_RECURRENT", queue, prefill)
    ends = list(accumulate(chunk["rows"] for chunk in chunks))
    assert [chunk["context tokens"] for chunk in chunks] == ends and ends[-1] == 100 > ends[1]
    assert len(steps("decode-1", "DECODE_CODA", transfer, decode)) == 4
