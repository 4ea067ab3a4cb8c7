"""Real workers that die, freeze and hang under real streams."""

import json
import re
import resource
import shutil
import signal
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import jsonschema
import pytest

from pd.worker.messages import start_timeout_s
from tests.support.models.looped import save_looped
from tests.support.serving.cluster import GREEDY, at_once, is_running, serve, stopped, until
from tests.support.serving.faults import sitecustomize as faults
from tests.support.serving.faulty import MIDWAY, faulty, holding
from tests.support.serving.http import COMPLETIONS, assert_refused, joined, streamed

pytestmark = pytest.mark.slow

SETTINGS = {
    "router.worker_timeout_s": 4,
    "router.avoid_link_s": 0.5,
    "router.max_unread_tokens": 2000,
    "handoff.read_timeout_s": 2,
    "handoff.max_quarantine": 0.02,
    "stage.ridge_rows": 99,
}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
DIGITS = {"type": "array", "items": {"enum": [*range(10)]}, "minItems": 20, "maxItems": 20}
KINDS = [
    {},
    {"temperature": 0.9, "top_p": 0.9, "min_p": 0.01, "logit_bias": {70: 2}, **PENALTIES},
    {"exit_threshold": 0.7, "min_loops": 1, "temperature": 0.7, "logprobs": 2},
    {"echo": True, "n": 2, "temperature": 1, "min_tokens": 60, "ignore_eos": False},
]


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    folder = save_looped(tmp_path_factory.mktemp("looped"), "ouro")
    with faulty(folder, tmp_path_factory.mktemp("f"), "--speculate", 2, **SETTINGS) as server:
        yield server


@pytest.fixture
def server(shared_cluster):
    """Whatever a test has broken must mend by itself, and be used again."""
    yield shared_cluster
    shared_cluster.wait_until_whole()
    until(lambda: shared_cluster.complete([1, 2])["pdloop"]["transferred_tokens"])
    shared_cluster.assert_nothing_held()


def reply(server, **fields):
    """All that a client sees of a stream, and apart from that, how often it was resumed."""
    body = {"prompt": list(range(3, 43)), "max_tokens": 90, **MIDWAY}
    body |= {"stream_options": {"include_usage": True}}
    *chunks, last = streamed(server, COMPLETIONS, GREEDY | body | fields)
    choices = joined(chunks)
    resumes = sum(choice.pop("pdloop")["resumes"] for choice in choices)
    scores = [choice.pop("logprobs")["token_logprobs"] for choice in choices]
    del last["usage"]["prompt_tokens_details"]
    return (choices, last["usage"], [pytest.approx(each, abs=1e-3) for each in scores]), resumes


def assert_same(disturbed, undisturbed):
    for (ours, _), (theirs, resumes) in zip(disturbed, undisturbed, strict=True):
        assert (*ours[:2], [scores.expected for scores in ours[2]], resumes) == (*theirs, 0)


@contextmanager
def held_midway(server, kinds):
    """Streams that cannot end before the block does, and must then equal undisturbed ones."""
    expected = [reply(server, **kind) for kind in kinds]
    made = server.count("generation_tokens")
    with ThreadPoolExecutor(len(kinds)) as pool, holding(server, "stream") as wait_until_held:
        replies = [pool.submit(reply, server, **kind) for kind in kinds]
        wait_until_held()
        until(lambda: server.count("generation_tokens") >= made + 20)
        yield wait_until_held
    assert_same([each.result() for each in replies], expected)
    assert any(each.result()[1] for each in replies)


def test_streams_of_every_kind_outlive_their_decode_worker_and_then_all_workers(server):
    prefill, decode = server.workers("prefill")[0], server.workers("decode")[0]
    with held_midway(server, KINDS) as wait_until_held:
        server.kill(decode)
        wait_until_held()  # on prefill, whole
        server.kill(prefill)
    server.wait_until_whole()
    assert {worker["id"] for worker in server.workers()}.isdisjoint([prefill["id"], decode["id"]])


def test_a_seeded_reply_under_a_schema_is_valid_and_the_same_after_its_worker_dies(server):
    kind = {"guided_json": DIGITS, "temperature": 1, "top_p": 0.9}
    with held_midway(server, [kind]):
        server.kill(server.workers("decode")[0])
    ((choice,), *_), _ = reply(server, **kind)
    jsonschema.validate(json.loads(choice["text"]), DIGITS)


def test_masked_and_free_requests_get_the_same_tokens_split_or_whole_with_drafts_or_not(server):
    kinds = [{"temperature": t, "guided_json": s} for t in (0, 0.9) for s in (DIGITS, None)]

    def replies(cluster):
        return at_once(lambda kind: reply(cluster, **kind), kinds)

    split_with_drafts = replies(server)
    until(lambda: server.count("spec_decode_num_accepted_tokens"))
    for options in (
        ["--both", 1, "--speculate", 2, "--set", "stage.ridge_rows=99"],
        ["--both", 1],
        [],
    ):
        with serve(server.model, "--dtype", "float32", "--kv-tokens", 1024, *options) as other:
            assert_same(replies(other), split_with_drafts)


def test_a_frozen_prefill_worker_is_killed_and_its_prompts_run_elsewhere(server):
    expected, (prefill,) = [reply(server, **kind) for kind in KINDS], server.workers("prefill")
    choices = sum(kind.get("n", 1) for kind in KINDS)
    with ThreadPoolExecutor(len(KINDS)) as pool, holding(server, "prompt"):
        replies = pool.map(lambda kind: reply(server, **kind), KINDS)
        until(lambda: server.sample("num_requests_waiting") == choices)
        server.kill(prefill, signal.SIGSTOP)
    assert_same(disturbed := list(replies), expected)
    assert all(resumes for _, resumes in disturbed)
    until(lambda: not is_running(prefill["pid"]))
    assert f"{prefill['id']} is down: it has been frozen" in server.log


def test_a_stream_leaves_a_frozen_worker_which_serves_again_if_it_wakes_in_time(server):
    (decode,) = server.workers("decode")
    with held_midway(server, KINDS[:1]), stopped(server, "decode"):
        until(lambda: server.workers("decode")[0]["state"] == "silent")
    assert f"{decode['id']} is silent" in server.log
    until(lambda: server.complete([1, 2])["pdloop"]["decode"] == decode["id"])


def test_a_worker_whose_engine_hangs_is_replaced_though_its_process_lives(server):
    server.expect_failures(1)
    assert_same(
        [disturbed := reply(server, seed=faults.HANGS_ONCE)],
        [reply(server, seed=faults.HANGS_ONCE)],
    )
    assert disturbed[1]
    stuck_s = until(lambda: re.search(r"its engine loop has been .* for (\S+) s", server.log))[1]
    assert float(stuck_s) < start_timeout_s(SETTINGS["router.worker_timeout_s"])


def test_a_request_that_kills_workers_ends_with_a_500_and_the_others_go_on(server):
    expected, failures = reply(server, max_tokens=600), server.count("resumes")
    server.expect_failures(3)
    with ThreadPoolExecutor() as pool, holding(server, "stream") as wait_until_held:
        bystander = pool.submit(reply, server, max_tokens=600)
        wait_until_held()
        killer = pool.submit(server.post, [1], seed=faults.KILLS)
        until(lambda: server.sample("num_requests_waiting") == 1)
    assert_refused(killer.result(), 500, None, "3 workers in a row")
    assert_same([bystander.result()], [expected])
    assert server.count("resumes") >= failures + 2


def test_workers_are_replaced_and_paired_after_a_cleaner_has_removed_their_sockets(server):
    (folder,) = server.files.glob("pdloop-*")
    shutil.rmtree(folder)
    server.kill(server.workers("decode")[0])
    server.wait_until_whole()
    assert server.complete([1, 2])["pdloop"]["transferred_tokens"]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_scaling_fails_cleanly_if_no_socket_can_be_made(server):
    (folder,), shape = server.files.glob("pdloop-*"), server.workers()
    moved = folder.rename(server.files / "moved")
    folder.touch()
    try:
        server.expect_failures(1)
        refused = server.http.post("/cluster/scale", json={"decode": 2})
        assert_refused(refused, 503, None, "the cluster keeps its shape")
    finally:
        folder.unlink()
        moved.rename(folder)
    assert [worker["pid"] for worker in server.workers()] == [worker["pid"] for worker in shape]


def test_silent_connections_leave_the_descriptors_to_replace_a_worker(server):
    router, url = server.router, server.http.base_url
    before = router.rlimit(resource.RLIMIT_NOFILE)
    router.rlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    with ExitStack() as clients:
        clients.callback(router.rlimit, resource.RLIMIT_NOFILE, before)
        (decode,) = server.workers("decode")
        for _ in range(400):
            clients.enter_context(socket.create_connection((url.host, url.port)))
        server.kill(decode)
        # The log is watched, since a request in the middle of the flood may rightly be turned away.
        replaced = rf"starting (\S+) in place of {decode['id']}\n(?s:.*) \1 is ready"
        until(lambda: re.search(replaced, server.log), seconds=120)
        assert not is_running(decode["pid"])
        server.wait_until_whole()


def test_a_worker_whose_reads_never_end_shows_its_quarantine_and_is_then_replaced(server):
    (decode,), prompts = server.workers("decode"), [[n] * 16 * 8 for n in (1, 2)]

    def is_gone_after_another_request():
        assert server.post(prompts[1], max_tokens=1).status_code == 200
        return not is_running(decode["pid"])

    (stall := server.files / "stall").touch()
    try:
        (choice,) = server.post(prompts[0], max_tokens=1).json()["choices"]
        assert choice["pdloop"]["resumes"] == 1
        until(lambda: server.sample("kv_pages_quarantined") == 8)
        server.expect_failures(1)
        until(is_gone_after_another_request)
    finally:
        stall.unlink()
    until(lambda: "quarantined behind reads that do not end" in server.log)


class Relay(socketserver.ThreadingUnixStreamServer):
    """Takes the place of a worker's socket, so that a test can cut the link to it."""

    daemon_threads = True

    def __init__(self, path):
        self._target, self._ends, self.is_cut = str(path.rename(f"{path}r")), [], False
        super().__init__(str(path), None)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, near, _):
        if not self.is_cut:
            with socket.socket(socket.AF_UNIX) as far:
                far.connect(self._target)
                self._ends += near, far
                threading.Thread(target=self._copy, args=(far, near), daemon=True).start()
                self._copy(near, far)

    def cut(self):
        self.is_cut = True
        for end in self._ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)


def test_a_dead_link_is_counted_and_avoided_and_used_again_once_it_is_back(tiny, tmp_path_factory):
    settings = {"handoff.lease_timeout_s": 1, "router.avoid_link_s": 3}
    with faulty(tiny, tmp_path_factory.mktemp("f"), **settings) as server:
        relay = Relay(next(server.files.glob("pdloop-*/prefill-0")))
        before = server.complete("hello")
        assert before["pdloop"]["transferred_tokens"]
        relay.cut()
        (during,) = server.post("hello").json()["choices"]
        assert (during["token_ids"], during["pdloop"]["resumes"]) == (before["token_ids"], 1)
        assert server.count("handoff_failures") == 1
        assert "prefill-0 has not answered" in server.log
        relay.is_cut = False
        until(lambda: server.complete("hello")["pdloop"]["transferred_tokens"])
        relay.shutdown()


def test_a_crash_loop_ends_with_its_cause_and_waiting_requests_with_a_503(tiny, tmp_path_factory):
    settings = {"cluster.restart_backoff_s": 0.1, "router.worker_wait_s": 0.2}
    with faulty(tiny, tmp_path_factory.mktemp("f"), **settings) as server:
        expected = server.complete("hello")["token_ids"]
        (server.files / "broken").touch()
        prefill, decode = server.workers()
        server.kill(prefill)
        until(lambda: "giving up after 5 restarts that failed" in server.log)
        assert server.complete("hello")["token_ids"] == expected
        assert sorted(worker["state"] for worker in server.workers()) == ["down", "ready"]

        with holding(server, "start"):  # or the cluster could end before it is asked
            server.kill(decode)
            until(lambda: server.http.get("/health").status_code == 503)
            for stream in (False, True):
                assert_refused(server.post("hello", stream=stream), 503, None, "no worker is alive")
        assert server.process.wait(30) == 1
        assert "every worker keeps failing" in (last := server.log.splitlines()[-1])
        assert "ended with status 3" in last
