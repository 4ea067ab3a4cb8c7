"""`pdloop bench` against servers: one that a test scripts, and a real one."""

import asyncio
import json
import signal
import socket
import subprocess
import sys

import pytest
from aiohttp import web

from pdloop.bench import workload
from pdloop.bench.result import load
from pdloop.bench.runner import run
from stage.api import SetupError
from tests.support import ROOT
from tests.support.models.checkpoints import VOCAB
from tests.support.serving.benchmarks import bench
from tests.support.serving.cluster import until
from tests.support.serving.fake_server import event, fake_server, healthy, send, sse, usage


@pytest.fixture
def closed_port():
    """Bound, so that nothing else can listen there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_every_kind_of_failure_is_counted_by_its_cause(tmp_path):
    async def reply(request, body, number):
        match number:
            case 0 | 1:
                return web.json_response({"error": {"message": "too\nbusy"}}, status=503)
            case 2:
                return await send(request, event(), sse({"error": {"message": "worker lost"}}))
            case 3:
                return await send(request, event(), b"data: [DONE]\n\n")
            case 4:
                response = await send(request, event())
                request.transport.close()
                return response
            case 5:
                return await send(request, b"data: <html>\n\n")
            case 8:
                return await send(request, b'error: {"message": "as llama.cpp did"}')
            case 6:
                return await send(request, event(finish="stop"), usage(1))
        return await healthy(request, body)

    with fake_server(reply) as server:
        ended = bench(server.url, "--requests", 9, "--output-len", 3, "--output", tmp_path / "r")
    result = load(tmp_path / "r")
    once = "no finish_reason", "broken stream", "unreadable event"
    assert result.summary.failures == {"HTTP 503": 2, "error event": 2, **dict.fromkeys(once, 1)}
    assert (ended.exit_code, len(result.requests), result.summary.completed) == (1, 9, 2)
    for words in ("2 with HTTP 503: too busy", "worker lost", "1 had fewer tokens than asked"):
        assert words in ended.stdout


def test_a_stream_that_stalls_is_a_timeout():
    async def reply(request, *_):
        await send(request, event())
        await asyncio.Event().wait()

    with fake_server(reply) as server:
        result = run(server.url, workload.fixed(1, 2, 1), model="m", timeout=0.05)
    assert result.summary.failures == {"timeout": 1}


def test_a_server_that_is_down_is_named_or_counted(closed_port):
    with pytest.raises(SetupError, match=f"no answer from http://{closed_port}/v1/models"):
        run(closed_port, workload.fixed(1, 1, 2))
    result = run(closed_port, workload.fixed(1, 1, 2), model="m", max_gap_ms=1)
    assert (result.summary.failures, result.summary.good) == ({"no connection": 2}, 0)


def test_the_key_is_sent_and_never_saved(tmp_path):
    with fake_server(key="s3cret") as server:
        with pytest.raises(SetupError, match=r"HTTP 401 \(wrong key\); check --api-key"):
            bench(server.url, PDLOOP_API_KEY=None)
        options = "--requests", 1, "--output", tmp_path / "r"
        assert bench(f"{server.url}/v1/", *options, PDLOOP_API_KEY="s3cret").exit_code == 0
    assert "s3cret" not in (tmp_path / "r").read_text()
    (body,) = server.bodies
    assert (body["model"], body["temperature"], body["ignore_eos"]) == ("first", 0, True)


def test_timed_arrivals_wait_for_no_reply_and_count_from_when_they_were_due(tmp_path):
    count, everyone = 120, asyncio.Event()  # more than a usual pool of connections

    async def reply(request, body, number):
        if number == count - 1:
            everyone.set()
        await everyone.wait()
        return await healthy(request, body)

    rows = [{"timestamp": 500 - n, "input_length": 1, "output_length": 1} for n in range(count)]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, rows)))
    with fake_server(reply) as server:
        result = run(server.url, workload.from_trace(tmp_path / "t"), speed=4, timeout=30)
    assert result.summary.completed == count
    due = [n / 4000 for n in reversed(range(count))]
    assert [record.start_s for record in result.requests] == pytest.approx(due, abs=2e-6)


def test_a_closed_loop_keeps_as_many_requests_open_as_it_has_clients():
    together = asyncio.Barrier(3)

    async def reply(request, body, _):
        await together.wait()
        return await healthy(request, body)

    with fake_server(reply) as server:
        records = run(server.url, workload.fixed(1, 1, 9), clients=3, timeout=30).requests
    assert not any(record.failure for record in records)
    assert max(sum(r.start_s <= at.start_s < r.end_s for r in records) for at in records) == 3


@pytest.mark.slow
def test_ctrl_c_reports_and_saves_what_finished(tmp_path):
    async def reply(request, body, number):
        if number == 2:
            await asyncio.Event().wait()
        return await healthy(request, body)

    with fake_server(reply) as server:
        options = [server.url, "--requests", "5", "--output", tmp_path / "r", "--timeout", "30"]
        command = [sys.executable, "-m", "pdloop", "bench", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            until(lambda: len(server.bodies) == 3)
            process.send_signal(signal.SIGINT)
            assert "3 did not finish" in process.communicate()[0]
    assert (process.returncode, load(tmp_path / "r").summary.completed) == (130, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give one URL"),
        ("ftp://URL", "is not a URL"),
        ("http://me:word@URL", "no password"),
        ("URL --clients 2 --rate 3", "--clients and --rate each set"),
        ("URL --clients 0", "--clients must be 1 or more"),
        ("URL --rate nan", "--rate must be a number above 0"),
        ("URL --speed 2", "--speed needs --trace"),
        ("URL --trace t --input-len 5", "--input-len does not go with --trace"),
        ("URL --trace t", "cannot read t: No such file"),
        ("URL --trace t --output t", "would overwrite the trace"),
        ("URL --output no/r.json", "cannot write no/r.json"),
        ("--plot p.png r.json --rate 1", "--rate does not go with --plot"),
        ("--plot p.png http://URL", "--plot takes saved results"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent_or_written(
    options, message, closed_port, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=message):
        bench(*options.replace("URL", closed_port).split())
    assert not any(tmp_path.iterdir())


def test_saved_results_are_plotted_without_a_server_and_never_overwritten(tmp_path):
    saved = ROOT / "tests/compatibility/result-v1.json"
    assert bench("--plot", tmp_path / "p.png", saved).exit_code == 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SetupError, match="must end in"):
        bench("--plot", tmp_path / "a.json", saved)


def test_the_command_line_loads_no_library_of_the_benchmark_until_it_runs():
    code = (
        "import sys, pdloop.cli.app; print({'aiohttp', 'matplotlib', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_real_server_gives_every_token_and_caches_only_what_the_trace_shares(server, tmp_path):
    lengths = {"timestamp": 0, "input_length": 1200, "output_length": 96}
    rows = [lengths | {"hash_ids": ids} for ids in ([0, 1, 2], [0, 1, 3], [4, 5, 6])]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, rows)))
    options = ["--trace", tmp_path / "t", "--shrink", 16, "--clients", 1, "--vocab-size", VOCAB]
    for _ in range(2):  # the second run must find nothing of the first
        assert bench(server.url, *options, "--output", tmp_path / "r").exit_code == 0
        records = load(tmp_path / "r").requests
        assert [record.cached_tokens for record in records] == [0, 64, 0]
        assert {(record.output_tokens, len(record.gaps_ms)) for record in records} == {(6, 5)}
