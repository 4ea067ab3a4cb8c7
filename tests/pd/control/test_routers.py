"""Real routers that share a port, and that die and freeze."""

import http.client
import json
import signal
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest

from pd.host.lifetime import private_folder
from tests.support.serving.cluster import GREEDY, freeze, is_running, until
from tests.support.serving.faulty import MIDWAY, faulty, holding
from tests.support.serving.http import assert_refused

pytestmark = pytest.mark.slow

LONG = {"prompt": [1, 2], "max_tokens": 8000, "stream": True, **GREEDY}
BRIEF = {"input": "Hi", "max_output_tokens": 2}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    options = ["--routers", 2, "--kv-tokens", 2**15, "--set", "router.max_stored_bytes=6000000"]
    options += ["--set", "router.worker_timeout_s=4", "--set", "cluster.restart_backoff_s=0"]
    with faulty(tiny, tmp_path_factory.mktemp("f"), *options) as running:
        # Each of these requests has a connection of its own, which no dead router can have held.
        running.http = httpx.Client(
            base_url=running.url, headers={"Connection": "close"}, timeout=60, trust_env=False
        )
        yield running


def connections_by_router(server, stack):
    """Open connections until each router has one. Each has had a reply, so it is accepted."""
    url, found = server.http.base_url, {}
    routers = [psutil.Process(router["pid"]) for router in server.routers()]

    def connect_one_more():
        client = stack.enter_context(closing(http.client.HTTPConnection(url.host, url.port, 60)))
        client.request("GET", "/health")
        client.getresponse().read()
        port = client.sock.getsockname()[1]
        for router in routers:
            if any(each.raddr and each.raddr.port == port for each in router.net_connections()):
                found[router] = client
        return len(found) == len(routers)

    until(connect_one_more)
    return found


def post(client, path, **body):
    client.request("POST", path, json.dumps(body))
    return client.getresponse()


def get(client, path):
    client.request("GET", path)
    return client.getresponse().read()


def test_each_router_answers_for_the_whole_server(server):
    with ExitStack() as stack:
        first, second = connections_by_router(server, stack).values()
        body, before = {"prompt": list(range(40)), "max_tokens": 3}, server.count("prompt_tokens")
        replies = [json.load(post(each, "/v1/completions", **body)) for each in (first, second)]
        assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
        assert server.count("prompt_tokens") == before + 80
        assert json.load(post(first, "/reset_prefix_cache")) == {"success": True}
        again = [json.load(post(second, "/v1/completions", **body))["usage"] for _ in range(3)]
        cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in again]
        assert (cached[0], cached[2]) == (0, 32)  # the second router has learned the new epoch
        for client in (first, second):
            listed = {
                each["id"] for each in json.loads(get(client, "/internal/status"))["requests"]
            }
            assert listed >= {f"{reply['id']}-0" for reply in replies}
        until(lambda: all(f"reply_id={reply['id']}" in server.log for reply in replies))

        for asked, other, roles in (first, second, [0, 2]), (second, first, [1, 1]):
            scaled = json.load(post(asked, "/cluster/scale", prefill=roles[0], decode=roles[1]))
            seen = json.loads(get(other, "/cluster"))
            assert [seen["settings"][role] for role in ("prefill", "decode")] == roles
            assert [w["role"] for w in seen["workers"]] == [w["role"] for w in scaled["workers"]]


def test_a_response_is_on_every_router_even_if_it_ended_while_the_supervisor_was_stopped(server):
    supervisor = psutil.Process(server.process.pid)
    # The metadata is more than a socket holds, so the query reaches the supervisor first.
    body = BRIEF | {"metadata": {"padding": "x" * 2**22}, "stream": True}
    with ExitStack() as stack:
        first, second = connections_by_router(server, stack).values()
        with ExitStack() as thaw:
            freeze(supervisor)
            thaw.callback(supervisor.resume)
            last = post(first, "/v1/responses", **body).read().rpartition(b"data: ")[2]
            made = json.loads(last)["response"]
            second.request("GET", f"/v1/responses/{made['id']}")
            assert post(first, "/v1/responses", **BRIEF).status == 200
        assert json.load(second.getresponse()) == made


def test_a_response_that_has_expired_is_a_404_that_names_it(server):
    body = BRIEF | {"metadata": {"padding": "x" * 2**22}}
    old, new = (server.http.post("/v1/responses", json=body).json()["id"] for _ in range(2))
    assert server.openai.responses.retrieve(new).id == new
    refused = server.http.post("/v1/responses", json=BRIEF | {"previous_response_id": old})
    assert_refused(refused, 404, "previous_response_id", old)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_lost_router_closes_only_its_own_connections(server, how):
    pids, models = [worker["pid"] for worker in server.workers()], server.http.get("/v1/models")
    with ExitStack() as stack:
        (victim, doomed), (_, spared) = connections_by_router(server, stack).items()
        kept = post(spared, "/v1/completions", **LONG)
        assert kept.readline().startswith(b"data:")
        with holding(server, "stream"):
            lost = post(doomed, "/v1/completions", **LONG, **MIDWAY)
            assert lost.readline().startswith(b"data:")
            before = server.samples()
            victim.send_signal(how)
        if how == signal.SIGKILL:
            victim.wait(20)
        assert server.complete([3])["token_ids"]
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            lost.read()
        assert all(kept.readline() for _ in range(200))
    server.assert_nothing_held()
    after = server.samples()
    counters = [name for name in before if name.endswith(("_total", "_count", "_bucket"))]
    assert all(after[name] >= before[name] for name in counters) and len(counters) > 30
    assert [worker["pid"] for worker in server.workers()] == pids and not after["resumes_total"]
    until(lambda: [router["state"] for router in server.routers()] == ["ready"] * 2)
    assert victim.pid not in [router["pid"] for router in server.routers()]
    with ExitStack() as stack:
        for client in connections_by_router(server, stack).values():
            assert get(client, "/v1/models") == models.content


def test_with_every_router_dead_a_connection_waits_for_the_next_which_knows_the_caches(server):
    prompt = list(range(100, 140))
    expected = server.complete(prompt)["token_ids"]
    made = server.http.post("/v1/responses", json=BRIEF).json()
    stored = server.openai.responses.retrieve(made["id"])
    for router in [psutil.Process(each["pid"]) for each in server.routers()]:
        router.kill()
        router.wait(20)
    choice = server.complete(prompt)
    assert (choice["token_ids"], choice["pdloop"]["transferred_tokens"]) == (expected, 8)
    assert server.openai.responses.retrieve(stored.id) == stored
    until(lambda: [router["state"] for router in server.routers()] == ["ready"] * 2)


def test_a_killed_supervisor_leaves_no_process_and_the_next_start_clears_its_folder(server):
    server.complete([1], guided_regex="a+")  # which starts a process that builds grammars
    children = psutil.Process(server.process.pid).children(recursive=True)
    (folder,) = server.files.glob("pdloop-*")
    (unmarked := server.files / "pdloop-of-another-program").mkdir()
    with private_folder(server.files):
        assert folder.exists() and len(children) == 5
    server.process.kill()
    server.process.wait()
    until(lambda: not any(is_running(child.pid) for child in children))
    with private_folder(server.files) as new:
        assert set(server.files.glob("pdloop-*")) == {new, unmarked}
