"""`pdloop serve` as a process: starting, failing to start and stopping."""

import math
import os
import shutil
import signal
import socket
import subprocess
from contextlib import closing

import httpx
import psutil
import pytest
from safetensors.torch import load_file, save_file

from pd.config import Config
from pd.host import resources
from pd.launchers.local import LocalLauncher
from router.supervision import Role
from stage.api import SetupError
from tests.support.models.checkpoints import edit_config
from tests.support.serving.cluster import PATIENT, SERVE, events, is_running, serve, until
from tests.support.serving.http import assert_refused, joined

pytestmark = pytest.mark.slow

SMALL = ["--dtype", "float32", "--kv-tokens", 8192]


def last_words(*options, **environment):
    """The one line with which a start fails, after any lines of progress."""
    afresh = {"env": os.environ | environment} if environment else {}  # imports may read it
    with serve(*options, wait=False, **afresh) as server:
        assert server.process.wait(240) == 1
        (line,) = (line for line in server.log.splitlines() if line[:1] != "[")
    return line


def test_an_unknown_architecture_names_the_known_ones(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    edit_config(tmp_path, model_type="mamba")
    assert "'mamba'" in (line := last_words(tmp_path))
    assert "llama, " in line


def test_precompile_starts_the_workers_and_ends_without_taking_the_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = [*map(str, SMALL), "--port", str(taken.getsockname()[1])]
        run = subprocess.run(
            [SERVE[0], "precompile", tiny, *options], capture_output=True, text=True
        )
    assert run.returncode == 0 and "warming up" in run.stderr
    assert run.stderr.endswith("the kernels are compiled and cached\n")


def test_weights_that_hold_nan_end_the_start(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] = math.nan
    save_file(weights, tmp_path / "model.safetensors")
    assert "the weights hold NaN" in last_words(tmp_path, *SMALL, "--both", 1)


def test_the_version_is_the_same_on_the_command_line_and_over_http(server):
    printed = subprocess.check_output([SERVE[0], "--version"], text=True)
    assert printed == f"pdloop {server.http.get('/version').json()['version']}\n"


def test_the_port_answers_while_the_model_is_downloaded(tmp_path):
    """The hub is a socket here that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "NO_PROXY": "*"}
        with (
            serve("a/model", "--port", port, wait=False, env=os.environ | environment),
            hub.accept()[0],
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
        ):
            assert client.get("/health/live").json() == {"status": "ok"}
            assert_refused(client.get("/health"), 503, None, "still starting")
            assert_refused(client.post("/v1/completions"), 503, None, "still starting")


def test_a_missing_model_is_named(tmp_path):
    assert f"{tmp_path}/none is not a folder" in last_words(tmp_path / "none")
    assert "no/such is not all in the cache" in last_words("no/such", HF_HUB_OFFLINE="1")


def test_a_bad_key_names_the_nearest(tmp_path):
    (tmp_path / "c.yaml").write_text("prefil: 2")
    assert "the nearest is 'prefill'" in last_words("--config", tmp_path / "c.yaml")


def test_a_busy_port_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in last_words(tiny, "--port", port)


@pytest.mark.parametrize(("key", "is_warned"), [([], True), (["--api-key", "k"], False)])
def test_listening_beyond_loopback_with_no_key_is_warned_of(tiny, key, is_warned):
    """In a network namespace of its own, where every address is still out of reach."""
    alone = ["unshare", "--net", "--map-root-user"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*alone, "true"], capture_output=True).returncode
    ):
        pytest.skip("this user may not make network namespaces")
    too_large = ["--both", "1", "--kv-tokens", str(2**34)]  # so that it ends by itself
    command = [*alone, *SERVE, str(tiny), "--host", "0.0.0.0", *too_large, *key]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert "too little memory" in said
    assert ("with no API key" in said) == is_warned


def test_too_little_memory_gives_the_numbers_and_the_cure(tiny):
    line = last_words(tiny, "--dtype", "float32", "--kv-tokens", 2**34)
    assert "12288.00 GiB for KV and its swap space" in line
    assert "lower --kv-tokens to" in line


def test_too_many_workers_for_the_memory_are_refused_before_any_starts(tiny, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 2**29)
    refusal = pytest.raises(SetupError, match=r"each of 2 worker processes .* its share is 256 MiB")
    with closing(LocalLauncher(Config(), tiny)) as launcher, refusal:
        launcher.assign_slots({0: Role.PREFILL, 1: Role.DECODE})


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing(tiny, tmp_path_factory):
    sockets = tmp_path_factory.mktemp("t")
    environment = os.environ | {"TMPDIR": str(sockets)}
    with serve(tiny, *SMALL, env=environment, start_new_session=True) as server:
        pids = [worker["pid"] for worker in server.workers()]
        uploading = server.connect([1] * 100, withhold=50)
        with server.stream([1], max_tokens=8000) as response:
            stream = events(response)
            next(stream)
            os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
            assert "stopping" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(20) == 0
        uploading.close()
        assert not any(map(is_running, pids))
        assert not list(sockets.glob("pdloop-*"))
        _, _, later = server.log.partition(f"ready at {server.url}\n")
        assert all(" INFO request " in line for line in later.splitlines())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_processes_that_are_still_starting_or_frozen_end_with_the_supervisor(
    tiny, tmp_path, number
):
    with serve(tiny, *SMALL, wait=False, env=os.environ | {"TMPDIR": str(tmp_path)}) as server:
        launcher = psutil.Process(server.process.pid)
        until(lambda: len(launcher.children()) == 3)
        pids = [child.pid for child in launcher.children()]
        until(lambda: all(psutil.Process(pid).num_threads() > 1 for pid in pids))
        for pid in pids[:2]:  # the router and a worker
            os.kill(pid, signal.SIGSTOP)
        launcher.send_signal(number)
        server.process.wait(20)
        until(lambda: not any(map(is_running, pids)))
        assert "Traceback" not in server.log


def test_sigterm_refuses_new_work_and_finishes_running_streams(tiny):
    with serve(tiny, *SMALL, *PATIENT) as server:
        expected = server.complete([1], max_tokens=50)["token_ids"]
        decode = psutil.Process(server.workers("decode")[0]["pid"])
        decode.suspend()
        with server.stream([1], max_tokens=50) as response:
            for child in psutil.Process(server.process.pid).children(recursive=True):
                child.terminate()  # as systemd does
            server.process.terminate()
            until(lambda: server.http.get("/health").status_code == 503)
            assert_refused(server.post([1], stream=True), 503, None, "stopping")
            assert {worker["state"] for worker in server.workers()} == {"draining"}
            decode.resume()
            *chunks, last = events(response)
        assert (joined(chunks)[0]["token_ids"], last) == (expected, "[DONE]")
        assert server.process.wait(20) == 0
        assert not is_running(decode.pid)


def test_a_drain_ends_at_its_deadline_with_an_error_for_what_still_runs(tiny):
    deadline = ["--set", "cluster.drain_timeout_s=0.2"]
    with serve(tiny, *SMALL, *PATIENT, *deadline, "--both", 1) as server:
        (worker,) = server.workers()
        os.kill(worker["pid"], signal.SIGSTOP)
        with server.stream([1]) as response:
            server.process.terminate()
            assert server.process.wait(20) == 0
            (last,) = events(response)
        assert "stopping" in last["error"]["message"]
        assert not is_running(worker["pid"])


def test_dummy_weights_serve_token_ids_from_pinned_workers_beside_a_users_modules(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "router.py").write_text("raise SystemExit('shadowed')")
    options = ["--load-format", "dummy", "--set", "cluster.lend_cores=false", *SMALL]
    with serve(".", *options, cwd=tmp_path) as server:
        choice = server.complete([1, 2, 3])
        assert (len(choice["token_ids"]), choice["text"]) == (16, "")
        for refused in (
            server.post("text"),
            server.post([1], stop="a"),
            server.http.get("/tokenizer_info"),
        ):
            assert "no tokenizer" in refused.json()["error"]["message"]
        first, second = (os.sched_getaffinity(worker["pid"]) for worker in server.workers())
        assert first | second == os.sched_getaffinity(0)
        assert first.isdisjoint(second) or len(first | second) == 1
