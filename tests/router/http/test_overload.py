"""Too many clients, and clients that read too slowly, through real sockets."""

import http.client
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.serving.cluster import GREEDY, PATIENT, serve, stopped, until
from tests.support.serving.http import COMPLETIONS

pytestmark = pytest.mark.slow

SETTINGS = ["router.max_waiting=8", "router.max_unread_tokens=50"]
BULKY = {
    "prompt": [[1], [2]],
    "max_tokens": 4000,
    "logprobs": 20,
    "return_tokens_as_token_ids": True,
}


def serve_small(tiny, *settings):
    options = ["--dtype", "float32", "--kv-tokens", 16384, "--max-num-seqs", 4, "--both", 1]
    return serve(tiny, *options, *PATIENT, *(f"--set={setting}" for setting in settings))


@pytest.fixture(scope="module")
def server(tiny):
    with serve_small(tiny, *SETTINGS) as running:
        yield running


def test_at_ten_times_the_load_accepted_requests_finish_and_the_others_get_a_429(server):
    expected = server.complete([1], max_tokens=200)["token_ids"]

    def client(number):
        if not number % 10:
            assert server.http.get("/health").status_code == 200
        response = server.post([1], max_tokens=200)
        if response.status_code == 200:
            assert response.json()["choices"][0]["token_ids"] == expected
        else:
            assert int(response.headers["Retry-After"]) > 0
        return response.status_code

    count = 10 * (8 + 4)
    with ThreadPoolExecutor(count) as pool, stopped(server):  # until the queue has overflowed
        clients = [pool.submit(client, number) for number in range(count)]
        until(lambda: any(each.done() for each in clients))
    statuses = Counter(each.result() for each in clients)
    assert statuses.keys() == {200, 429}
    assert statuses[200] >= 8


def stalled_client(server):
    """It asks for much, and reads nothing."""
    url = server.http.base_url
    connection = http.client.HTTPConnection(url.host, url.port, timeout=60)
    connection.request("POST", COMPLETIONS, json.dumps(GREEDY | BULKY | {"stream": True}))
    until(lambda: server.sample("num_requests_running"))
    return closing(connection)


def test_a_slow_reader_holds_nothing_on_the_workers_and_still_gets_every_token(server):
    counts = [before := server.count("generation_tokens")]
    with stalled_client(server) as connection:
        while len(counts) < 3 or counts[-1] != counts[-2] or server.workers()[0]["requests"]:
            time.sleep(0.7)
            counts.append(server.count("generation_tokens"))
        assert counts[-1] - before < 2 * BULKY["max_tokens"]
        server.assert_nothing_held()
        *chunks, last = connection.getresponse().read().removeprefix(b"data: ").split(b"data: ")
    assert last.strip() == b"[DONE]"
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert Counter(each["index"] for each in choices) == dict.fromkeys((0, 1), BULKY["max_tokens"])
    assert server.count("resumes") == 0


def test_a_client_that_never_reads_again_is_dropped(tiny):
    with serve_small(tiny, *SETTINGS, "router.send_timeout_s=1") as server, stalled_client(server):
        until(lambda: server.count("request_success", finished_reason="abort") == 2)
