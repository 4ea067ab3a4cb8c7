"""A 2P2D cluster under load, while one worker of each role is killed or stopped again and again."""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import islice, pairwise, product

import psutil
import pytest

from tests.support.checkpoints import VOCAB
from tests.support.cluster import events, serve
from tests.support.http import joined
from tests.support.looped import save_looped

pytestmark = pytest.mark.slow

CLIENTS, CASES, LEAVERS = 12, 100, 0.1
MARGIN = 0.01  # between the top two log-probs; rounding moves them by about 1e-5
MAX_GROWTH = {"MB": 16, "descriptors": 4}


def clear_cases(server, rng):
    """Requests and their undisturbed replies, with no near tie that rounding could flip."""
    while True:
        prompt = [rng.randrange(VOCAB) for _ in range(rng.randint(1, 120))]
        fields = {"max_tokens": rng.randint(1, 32), "return_tokens_as_token_ids": True}
        fields |= rng.choice([{}, {"max_loops": 2}, {"exit_threshold": 0.7, "min_loops": 1}])
        choice = server.complete(prompt, logprobs=2, **fields)
        tops = [sorted(top.values()) for top in choice["logprobs"]["top_logprobs"]]
        if all(top[-1] - top[-2] > MARGIN for top in tops):
            yield prompt, fields, choice


def client(server, cases, rng, stop):
    seen = Counter()
    while not stop.is_set():
        prompt, fields, expected = rng.choice(cases)
        length, leaves = fields["max_tokens"], rng.random() < LEAVERS
        wanted = rng.randrange(length) if leaves else length
        with server.stream(prompt, **fields) as response:
            assert response.status_code == 200, response.read()
            stream = events(response)
            chunks = list(islice(stream, wanted))
            assert all("choices" in chunk for chunk in chunks), chunks[-1]
            assert leaves or list(stream) == ["[DONE]"]
        assert len(chunks) == wanted
        for choice in joined(chunks):
            for field in ("token_ids", "exit_depths"):
                assert choice[field] == expected[field][:wanted], "a wrong token"
        seen.update({"requests": 1, "left early": leaves, "tokens": wanted})
    return seen


def harass(server, role, spared, rng, stop):
    seen, last = Counter(), None
    while not stop.wait(0.2):
        (victim,) = (worker for worker in server.workers(role) if worker["pid"] not in spared)
        if victim["state"] == "ready" and victim["id"] != last:
            time.sleep(rng.uniform(0.5, 3))
            server.kill(victim, how := rng.choice([signal.SIGKILL, signal.SIGSTOP]))
            seen[f"{role} {how.name}"] += 1
            last = victim["id"]
    return seen


def footprint(pid, port):
    """Without the connections of clients, which come and go."""
    process = psutil.Process(pid)
    clients = sum(each.laddr.port == port for each in process.net_connections("tcp"))
    return {"MB": process.memory_info().rss / 1e6, "descriptors": process.num_fds() - clients}


def test_no_token_is_wrong_no_request_fails_and_nothing_grows(tmp_path, rng, seconds):
    """Growth is judged only in runs of two minutes or more."""
    options = ["--dtype", "float32", "--kv-tokens", 2048, "--prefill", 2, "--decode", 2]
    with serve(save_looped(tmp_path, "ouro"), *options) as server:
        cases = list(islice(clear_cases(server, rng), CASES))
        spared = {role: server.workers(role)[0]["pid"] for role in ("prefill", "decode")}
        watched, marks = {"router": server.process.pid, **spared}, []
        totals = Counter()
        for share in (0.25, 0.75) if seconds >= 120 else (1,):  # the first fills every cache
            totals += churn(server, cases, set(spared.values()), rng, share * seconds)
            server.wait_until_whole()
            server.assert_nothing_held()
            marks.append(
                {name: footprint(pid, server.http.base_url.port) for name, pid in watched.items()}
            )
        totals["resumes"] = server.count("resumes")
    print(dict(totals), *marks, sep="\n")
    assert totals["resumes"] and totals["left early"]
    for before, after in pairwise(marks):
        for name, (unit, most) in product(watched, MAX_GROWTH.items()):
            assert after[name][unit] - before[name][unit] <= most, (name, unit)


def churn(server, cases, spared, rng, seconds):
    stop = threading.Event()

    def own():
        return random.Random(rng.random())

    with ThreadPoolExecutor(CLIENTS + 2) as pool:
        jobs = [pool.submit(client, server, cases, own(), stop) for _ in range(CLIENTS)]
        jobs += [
            pool.submit(harass, server, role, spared, own(), stop) for role in ("prefill", "decode")
        ]
        try:
            wait(jobs, seconds, FIRST_EXCEPTION)
        finally:
            stop.set()
    return sum((job.result() for job in jobs), Counter())
