"""Clusters on Ray. Each host is a network namespace with no way out."""

import socket
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.pd.control.test_changes import assert_from, change, load_model
from tests.pdloop.test_shadowing import OURS, plant
from tests.support.models.adapters import save_adapter, save_changed
from tests.support.serving import cluster
from tests.support.serving.cluster import freeze, is_running, until
from tests.support.serving.hosts import hosts
from tests.support.serving.traffic import (
    PROMPTS,
    SAMPLING,
    expected_tokens,
    scale_up_and_down,
    traffic,
)

pytestmark = pytest.mark.slow

OPTIONS = ["--dtype", "float32", "--kv-tokens", 4096]
PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4


@pytest.fixture(scope="module")
def expected(tiny):
    return expected_tokens(tiny)


@contextmanager
def serve(host, *options):
    """From a folder, also on PYTHONPATH, whose modules have the names of ours."""
    plant(host.folder, OURS)
    where = {"prefix": [*host.prefix, f"PYTHONPATH={host.folder}"], "cwd": host.folder}
    with host.entered(), cluster.serve(*options, *OPTIONS, **where) as server:
        yield server


def refusal(host, *options):
    command = [*host.prefix, *cluster.SERVE, "--port", "0", *map(str, options)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert run.returncode == 1 and "Traceback" not in run.stderr, run.stderr
    return run.stderr.splitlines()[-1]


# One cluster goes through the next tests in order.


@pytest.fixture(scope="module")
def nodes():
    with hosts(2) as (head, other):
        head.wire(other, "10.77.0.1", "10.77.0.2")
        folder = ["--temp-dir", head.folder / "ray"]
        head.start_ray("--head", "--num-cpus", 1, "--include-dashboard", "false", *folder)
        other.start_ray("--address", "10.77.0.1:6379", "--num-cpus", 1)
        yield head, other


@pytest.fixture(scope="module")
def server(nodes, tiny):
    settings = {"cluster.worker_cpus": 0.5, "cluster.placement_timeout_s": 5}
    settings |= {"cluster.restart_backoff_s": 0.1, "stage.always_load": "true"}
    settings |= {"router.worker_timeout_s": 4, "router.avoid_link_s": 0.5}
    settings |= {"router.worker_silence_s": 3}  # after a short cut, TCP may wait a second to resend
    options = [f"--set={key}={value}" for key, value in settings.items()]
    with serve(nodes[0], tiny, "--ray", "10.77.0.1:6379", "--enable-lora", *options) as server:
        yield server


def test_kv_crosses_the_link_and_gives_the_tokens_of_one_host(nodes, server, expected):
    assert sorted(worker["host"] for worker in server.workers()) == ["10.77.0.1", "10.77.0.2"]
    towards_decode = "rx" if server.workers("decode")[0]["host"] == "10.77.0.1" else "tx"
    before = nodes[0].counters()[towards_decode]["bytes"]
    assert server.complete([7] * 3200, max_tokens=1)["pdloop"]["transferred_tokens"] == 3200
    crossed = nodes[0].counters()[towards_decode]["bytes"] - before
    assert 200 * PAGE_BYTES < crossed < 400 * PAGE_BYTES
    assert [server.complete(each, **SAMPLING)["token_ids"] for each in PROMPTS] == expected


def test_a_next_turn_loads_the_replys_pages_back_over_the_link(server):
    prompt = [9] * 32
    turn = [*prompt, *server.complete(prompt, max_tokens=49)["token_ids"]]
    loaded = server.complete(turn, max_tokens=1)["pdloop"]["loaded_tokens"]
    assert loaded == {"peer": 48, "host": 0, "disk": 0}


def test_adapters_and_new_weights_reach_both_hosts(server, tiny, tmp_path):
    base, new = load_model(tiny), save_changed(tiny, tmp_path / "new")
    adapted = save_adapter(base, tmp_path / "a")
    change(server, "/v1/load_lora_adapter", lora_name="a", lora_path=tmp_path / "a")
    assert_from(adapted, server.complete(PROMPTS[3], model="a"), PROMPTS[3])
    for folder in new, tiny:
        change(server, "/update_weights_from_disk", model_path=folder)
        assert_from(load_model(folder), server.complete(PROMPTS[3]), PROMPTS[3])


def test_a_short_cut_of_the_link_only_pauses_streams(nodes, server, expected):
    with traffic(server, expected) as running:
        nodes[1].ip("link", "set", "wire", "down")
        time.sleep(0.5)
        nodes[1].ip("link", "set", "wire", "up")
        running.wait_for(streams=len(PROMPTS))
    assert server.count("resumes") == 0


def test_streams_outlast_a_long_cut_and_the_far_worker_is_replaced(nodes, server, expected):
    (far,) = (worker for worker in server.workers() if worker["host"] == "10.77.0.2")
    with traffic(server, expected) as running:
        nodes[1].ip("link", "set", "wire", "down")
        server.expect_failures(1)
        running.wait_for_resume()
        until(lambda: server.count("worker_failures"))
        nodes[1].ip("link", "set", "wire", "up")
        server.wait_until_whole()
        running.wait_for(lambda ended: ended["transferred_tokens"])
    until(lambda: not is_running(far["pid"]))


def test_streams_go_on_while_rays_head_is_frozen_and_a_worker_dies(nodes, server, expected):
    head = nodes[0].program("gcs_server")
    with traffic(server, expected) as running:
        head.suspend()
        try:
            server.kill(server.workers("decode")[0])
            running.wait_for_resume()
            running.wait_for(streams=len(PROMPTS))
        finally:
            head.resume()
        server.wait_until_whole()


def test_scaling_under_load_fails_no_request(server, expected):
    with traffic(server, expected) as running:
        removed = scale_up_and_down(server, running)
    until(lambda: not any(map(is_running, removed)))


def test_a_shape_with_no_room_names_the_resource_and_changes_nothing(server):
    before = server.scale(prefill=2, decode=2)
    server.expect_failures(1)
    response = server.http.post("/cluster/scale", json={"decode": 3})
    assert response.status_code == 503
    assert "CPU is missing (free: 0 of 2 CPU)" in response.json()["error"]["message"]
    assert [worker["pid"] for worker in server.workers()] == [each["pid"] for each in before]


def test_streams_outlast_a_dead_node_and_its_workers_wait_for_a_new_one(nodes, server, expected):
    server.scale(prefill=2, decode=2)  # which fills both nodes
    far = {each["id"]: each["pid"] for each in server.workers() if each["host"] == "10.77.0.2"}

    def needs_a_far_worker():
        rows = server.http.get("/internal/status").json()["requests"]
        return any(
            row["decode"] in far or (row["prefill"] in far and not row["outputs"])
            for row in rows
            if not row["finish_reason"]
        )

    with traffic(server, expected) as running:
        for pid in far.values():  # both may be prefill workers, which are mostly idle
            freeze(psutil.Process(pid))
        until(needs_a_far_worker)
        nodes[1].crash()
        server.expect_failures(2)
        running.wait_for_resume()
        running.wait_for(streams=len(PROMPTS))
    nodes[1].start_ray("--address", "10.77.0.1:6379", "--num-cpus", 1)
    server.wait_until_whole()
    assert [worker["host"] for worker in server.workers()].count("10.77.0.2") == 2


def test_the_cluster_ends_and_says_why_when_ray_dies_on_the_routers_node(nodes, server):
    nodes[0].program("raylet").kill()
    assert server.process.wait(120) == 1
    assert "Ray has ended on this node" in server.log.splitlines()[-1]


def test_ray_local_replaces_a_group_whole_stays_on_loopback_and_leaves_nothing(tiny, expected):
    """Whatever it sent anywhere else would take the one route, to a host that does not forward."""
    with hosts(2) as (host, sink):
        host.wire(sink, "10.77.0.1", "10.77.0.2")
        host.ip("route", "add", "default", "via", "10.77.0.2")
        with serve(host, tiny, "--ray", "local", "--decode-tp", 2) as server:
            first, second = server.workers("decode")[0]["pids"]
            server.kill({"pid": second})
            server.wait_until_whole()
            assert not is_running(first)
            assert server.complete(PROMPTS[2], **SAMPLING)["token_ids"] == expected[2]
            sockets = subprocess.check_output([*host.prefix, "ss", "-Hltun"], text=True)
            bound = {line.split()[4].rpartition(":")[0] for line in sockets.splitlines()}
            assert bound <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}, sockets
        assert host.counters()["tx"]["packets"] == 0
        until(lambda: not host.pids())
        with host.entered(), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.sendto(b"would be counted", ("10.77.0.2", 9))
        assert host.counters()["tx"]["packets"] > 0


def test_a_killed_supervisor_takes_its_private_ray_with_it(tiny):
    with hosts(1) as (host,):
        with serve(host, tiny, "--ray", "local", "--both", 1) as server:
            server.process.kill()
            server.process.wait()
        until(lambda: not host.pids(), seconds=20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ray", "local", "--set", "cluster.worker_cpus=4000"], "too few CPUs: 2 workers"),
        (["--ray", "127.0.0.1:6379"], "cannot use --ray 127.0.0.1:6379"),
    ],
)
def test_a_cluster_that_ray_cannot_start_is_one_line_with_the_cause(tiny, options, message):
    with hosts(1) as (host,):
        assert message in refusal(host, tiny, *options)
        until(lambda: not host.pids())
