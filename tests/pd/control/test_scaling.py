"""Changing a cluster's shape while it serves."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pd.control.members import WorkerMember
from pd.control.scaling import plan
from pd.control.supervisor import ProcessSlot
from router.supervision import Role, WorkerState
from stage.api import EngineStats
from tests.support.serving import cluster
from tests.support.serving.cluster import is_running, until
from tests.support.serving.faulty import MIDWAY, faulty, holding
from tests.support.serving.http import COMPLETIONS, joined, streamed
from tests.support.serving.traffic import SAMPLING, expected_tokens, scale_up_and_down, traffic

pytestmark = pytest.mark.slow

P, D, B = Role


def slot(number, name):
    """Named by its role's letter and its streams. With `?` it is starting; with `!`, given up."""
    state = {"?": WorkerState.STARTING, "!": WorkerState.DOWN}.get(name[-1], WorkerState.READY)
    worker = WorkerMember(name, {role[0]: role for role in Role}[name[0]], state=state)
    worker.stats, made = EngineStats(int(name[1])), ProcessSlot(number, worker)
    made.task = SimpleNamespace(done=lambda: state is WorkerState.DOWN)
    return made


@pytest.mark.parametrize(
    ("names", "wanted", "added", "changed", "removed"),
    [
        ("p0 d0", (2, 2, 0), [P, D], {}, []),
        ("p0 d1 d5 d2", (1, 1, 0), [], {}, ["d2", "d1"]),
        ("p0 d1 d5 d2", (2, 1, 0), [], {"d2": P}, ["d1"]),
        ("b0 b1", (1, 2, 0), [D], {"b1": P, "b0": D}, []),
        ("p0 d0? d0", (1, 1, 0), [], {}, ["d0?"]),
        ("p0 d0?", (0, 1, 0), [], {"p0": D}, ["d0?"]),
        ("p0 p1 d0? d1?", (1, 1, 0), [], {"p0": D}, ["d1?", "d0?"]),
        ("p0 d0?", (1, 1, 0), [], {}, []),
        ("p0! d0", (1, 1, 0), [P], {}, ["p0!"]),
    ],
)
def test_a_plan_starts_as_few_workers_as_it_can_and_keeps_the_busiest(
    names, wanted, added, changed, removed
):
    made = plan(
        [slot(*each) for each in enumerate(names.split())],
        dict(zip(Role, wanted, strict=True)),
        lambda _: 1,
    )
    assert made.added == added
    assert {each.member.id: role for each, role in made.changed.items()} == changed
    assert [each.member.id for each in made.removed] == removed


def test_a_worker_keeps_its_degree_so_it_cannot_take_a_role_of_another():
    slots = [slot(*each) for each in enumerate(["p0", "p1", "p2"])]
    made = plan(slots, dict(zip(Role, (1, 1, 1), strict=True)), lambda role: 1 + (role is D))
    assert (made.added, list(made.changed.values()), len(made.removed)) == ([D], [Role.BOTH], 1)


@pytest.fixture(scope="module")
def scalable(tiny, tmp_path_factory):
    with faulty(tiny, tmp_path_factory.mktemp("f")) as running:
        yield running


@pytest.fixture(scope="module")
def expected(tiny):
    return expected_tokens(tiny)


def run_scale(server, *options):
    command = [cluster.SERVE[0], "scale", server.url, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_scaling_up_and_down_under_load_fails_no_request(scalable, expected):
    with traffic(scalable, expected) as running:
        removed = scale_up_and_down(scalable, running)
        assert len(removed) == 2 and not any(map(is_running, removed))
        # Each has cores of its own again. That shows under load, when neither lends them.
        if len(os.sched_getaffinity(0)) > 1:
            prefill, decode = (scalable.workers(role)[0]["pid"] for role in (P, D))
            until(lambda: os.sched_getaffinity(decode) - os.sched_getaffinity(prefill))
    assert scalable.count("resumes") == 0


def test_roles_change_under_load_in_the_same_processes(scalable, expected):
    pids = {worker["id"]: worker["pid"] for worker in scalable.workers()}
    with traffic(scalable, expected) as running:
        for shape in [(0, 2, 0), (0, 0, 2), (2, 0, 0), (1, 1, 0)]:
            counts = dict(zip(Role, shape, strict=True))
            workers = scalable.scale(**counts)
            assert {worker["id"]: worker["pid"] for worker in workers} == pids
            assert counts.items() <= scalable.http.get("/cluster").json()["settings"].items()
            is_split = shape == (1, 1, 0)
            running.wait_for(lambda e, split=is_split: (e["prefill"] != e["decode"]) == split, 4)


def test_a_drained_workers_stream_goes_on_elsewhere_with_the_same_tokens(scalable):
    fields = SAMPLING | MIDWAY
    undisturbed = scalable.complete([1, 2], **fields)["token_ids"]
    body, made = cluster.GREEDY | fields | {"prompt": [1, 2]}, scalable.count("generation_tokens")
    with ThreadPoolExecutor() as pool, holding(scalable, "stream") as wait_until_held:
        stream = pool.submit(streamed, scalable, COMPLETIONS, body)
        wait_until_held()
        until(lambda: scalable.count("generation_tokens") > made)
        scaled = pool.submit(scalable.scale, decode=0)
        wait_until_held()  # on the worker that is left
    (choice,), (kept,) = joined(stream.result()), scaled.result()
    assert choice["token_ids"] == undisturbed
    assert (kept["role"], choice["pdloop"]["decode"]) == ("prefill", kept["id"])

    run = run_scale(scalable, "--decode", 1)
    assert run.returncode == 0
    assert sorted(line.split()[1:3] for line in run.stdout.splitlines()[1:]) == [
        ["decode", "ready"],
        ["prefill", "ready"],
    ]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({}, 400, "no count"),
        ({"prefil": 2}, 400, "prefil"),
        ({"decode": -1}, 400, "decode"),
        ({"decode": True}, 400, "decode"),
        ({"prefill": 0, "decode": 0}, 400, "no worker"),
        ({"prefill": 1024, "decode": 1024, "both": 1024}, 503, "too little memory"),
    ],
)
def test_a_shape_that_cannot_be_is_refused_and_changes_nothing(scalable, body, status, words):
    before = [(worker["pid"], worker["role"]) for worker in scalable.workers()]
    response = scalable.http.post("/cluster/scale", json=body)
    assert response.status_code == status and words in response.json()["error"]["message"]
    assert [(worker["pid"], worker["role"]) for worker in scalable.workers()] == before


@pytest.mark.parametrize(
    "header", [{"X-Forwarded-For": "192.0.2.1"}, {"Via": "1.1 a"}, {"Origin": "http://a.test"}]
)
def test_with_no_key_scaling_is_not_for_a_proxys_clients_or_for_web_pages(scalable, header):
    assert (
        scalable.http.post("/cluster/scale", json={"decode": 1}, headers=header).status_code == 403
    )


def test_with_a_key_scaling_needs_it(guarded):
    refused = run_scale(guarded, "--decode", 1)
    assert refused.returncode == 1 and "set --api-key" in refused.stderr
    assert run_scale(guarded, "--decode", 1, "--api-key", cluster.KEY).returncode == 0
