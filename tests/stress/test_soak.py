"""A cluster under agents' traffic, while workers, ranks and routers are killed and stopped."""

import http.client
import json
import random
import signal
import threading
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice, product

import httpx
import psutil
import pytest

from tests.stress.conftest import SLOWEST_REQUEST_S
from tests.support.models.adapters import save_looped_adapter
from tests.support.models.checkpoints import VOCAB
from tests.support.models.looped import save_looped
from tests.support.serving.cluster import GREEDY, KEY, at_once, is_running, serve, until
from tests.support.serving.http import CHAT, COMPLETIONS

pytestmark = pytest.mark.slow

CLIENTS, CASES, LEAVERS = 48, 60, 0.1
ROLES = "prefill", "decode", "both", "router"
TIER_GIB = 2**-8  # so small that what the tiers hold cannot pass for growth
MARGIN = 0.01  # between the top two log-probs; rounding moves them by about 1e-5
MAX_GROWTH = {"MB": 16, "descriptors": 4}
TENANTS = {"a": {"keys": ["ka"], "weight": 3}, "b": {"keys": ["kb"], "max_running": 12}}
KEYS = "ka", "ka", "kb", KEY
BITS = {"type": "array", "items": {"enum": [0, 1]}, "minItems": 2, "maxItems": 4}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def make_case(rng, kind):
    if kind == "tool":
        fields = {"messages": [{"role": "user", "content": str(rng.random())}], "logprobs": False}
        return CHAT, fields | {"tools": [TOOL], "tool_choice": "required", "max_tokens": 24}
    fields = {"prompt": [rng.randrange(VOCAB) for _ in range(rng.randint(1, 60))]}
    fields |= {"max_tokens": rng.randint(1, 12), "logprobs": 2, "return_tokens_as_token_ids": True}
    options = {"schema": {"guided_json": BITS}, "shallow": {"max_loops": 2}, "plain": {}}
    options |= {"gated": {"exit_threshold": 0.7, "min_loops": 1}, "adapted": {"model": "tuned"}}
    return COMPLETIONS, fields | options[kind]


def clear_cases(server, rng):
    """Requests and their undisturbed replies, with no near tie that rounding could flip.

    Log-probs do not show the ties that remain under a grammar.
    """

    def answer(case):
        _, path, fields = case
        return case, server.http.post(path, json=GREEDY | fields).json()["choices"]

    kinds = ["tool", "schema", "shallow", "gated", *["adapted"] * 4, *["plain"] * 12]
    rounds = ([(kind, *make_case(rng, kind)) for kind in kinds] for _ in range(CASES))
    for (kind, path, fields), (choice,) in chain.from_iterable(at_once(answer, r) for r in rounds):
        tops = choice["logprobs"]["top_logprobs"] if path == COMPLETIONS else []
        if all(a - b > MARGIN for *_, b, a in (sorted(top.values()) for top in tops)):
            body = json.dumps(GREEDY | fields | {"stream": True, "logprobs": None})
            yield (
                kind,
                path,
                body,
                list(zip(choice["token_ids"], choice["exit_depths"], strict=True)),
            )


def stream(connection, key, path, body, seen):
    connection.request("POST", path, body, {"Authorization": f"Bearer {key}"})
    response = connection.getresponse()
    assert response.status == 200, response.read()
    for line in response:
        if line.startswith(b"data: {"):
            assert b'"choices"' in line, line
            (choice,) = json.loads(line[6:])["choices"]
            loaded = choice.get("pdloop", {}).get("loaded_tokens", {})
            seen.update({f"tokens from {source}": n for source, n in loaded.items()})
            yield from zip(choice["token_ids"], choice["exit_depths"], strict=True)
        elif line.startswith(b"data: [DONE]"):
            response.read()
            return
    raise ConnectionError("the stream broke off")


def client(server, cases, doomed, seen, rng, stop):
    """Send request after request. Only a connection that a lost router had may fail."""
    url = server.http.base_url
    with closing(http.client.HTTPConnection(url.host, url.port, timeout=120)) as connection:
        while not stop.is_set():
            if not connection.sock:
                connection.connect()
            (kind, path, body, expected), own = rng.choice(cases), connection.sock.getsockname()
            wanted = rng.randrange(len(expected)) + 1 if rng.random() < LEAVERS else None
            try:
                tokens = list(
                    islice(stream(connection, rng.choice(KEYS), path, body, seen), wanted)
                )
                assert tokens == expected[:wanted], "a wrong token"
                seen.update(
                    {"requests": 1, kind: 1, "left early": bool(wanted), "tokens": len(tokens)}
                )
            except (OSError, http.client.HTTPException):
                assert own in doomed
                doomed.remove(own)
                seen["cut off with a router"], wanted = seen["cut off with a router"] + 1, True
            if wanted:
                connection.close()


def ask(question):
    """A router may be lost under this request too."""
    for _ in range(3):
        with suppress(httpx.TransportError):
            return question()
    raise AssertionError("no router answers")


def harass(server, role, spared, doomed, pause_s, seen, rng, stop):
    last = None
    while not stop.wait(rng.uniform(pause_s / 6, pause_s)):
        members = ask(server.routers if role == "router" else server.workers)
        others = [m for m in members if m["pid"] not in spared]
        victim = next((m for m in others if m.get("role", role) == role), None)
        if victim and victim["state"] == "ready" and victim["id"] != last:
            process = psutil.Process(rng.choice(victim.get("pids", [victim["pid"]])))
            process.suspend()
            if role == "router":
                until(lambda process=process: process.status() == psutil.STATUS_STOPPED)
                doomed.update(tuple(each.raddr) for each in process.net_connections("tcp"))
            else:
                server.expect_failures(1)
            process.send_signal(how := rng.choice([signal.SIGKILL, signal.SIGSTOP]))
            seen.update([role, f"{role} {how.name}"])
            last = victim["id"]
            until(lambda process=process: not is_running(process.pid), seconds=60)


def footprint(pid, port):
    """Without the connections of clients, which come and go."""
    process = psutil.Process(pid)
    clients = sum(each.laddr.port == port for each in process.net_connections("tcp"))
    return {"MB": process.memory_info().rss / 1e6, "descriptors": process.num_fds() - clients}


def test_no_token_is_wrong_no_request_fails_and_nothing_grows(tmp_path, rng, seconds, requests):
    """The `both` worker has two ranks, and the collector of spans is down.

    Growth is judged only in runs of two minutes or more, after a quarter that fills every cache.
    """
    options = ["--dtype", "float32", "--kv-tokens", 4096, "--routers", 2, "--speculate", 2]
    options += ["--prefill", 2, "--decode", 2, "--both", 1, "--prefill-tp", 1, "--decode-tp", 1]
    options += ["-tp", 2, "--set", "stage.ridge_rows=99", "--set", "stage.proposer=lookup"]
    options += ["--log-level", "warning", "--set", "router.worker_timeout_s=4"]
    # Faults this dense can hit one request three times by chance, which by default gives it up.
    options += ["--set", "router.max_crashes=6"]
    options += ["--kv-offloading-size", TIER_GIB, "--kv-disk-size", TIER_GIB]
    options += ["--kv-disk-path", tmp_path / "disk", "--set", "stage.always_load=true"]
    options += ["--admin-key", KEY, "--set", f"tenants={json.dumps(TENANTS)}", "--auto-roles"]
    options += ["--otlp-traces-endpoint", "http://127.0.0.1:9/v1/traces"]
    options += ["--lora-modules", f"tuned={tmp_path / 'adapter'}"]
    (base := tmp_path / "base").mkdir()
    save_looped_adapter(save_looped(base, "ouro"), tmp_path / "adapter")
    with serve(base, *options) as server:
        cases = list(islice(clear_cases(server, rng), CASES))
        spared = {role: server.workers(role)[0]["pid"] for role in ("prefill", "decode")}
        spared["router"] = server.routers()[0]["pid"]
        watched, marks, totals = {"supervisor": server.process.pid, **spared}, [], Counter()
        for share in [0.25] * 4 if seconds >= 120 else [1]:
            length = share * seconds, share * requests
            totals += churn(server, cases, set(spared.values()), rng, *length)
            until(lambda: {each["state"] for each in ask(server.routers)} == {"ready"})
            server.wait_until_whole()
            server.assert_nothing_held()
            port = server.http.base_url.port
            marks.append({name: footprint(pid, port) for name, pid in watched.items()})
        totals["resumes"] = server.count("resumes")
        totals["drafts kept by the living"] = server.count("spec_decode_num_accepted_tokens")
    print(dict(totals), *marks, sep="\n")
    assert totals["resumes"]  # the count outlives the routers that were lost
    for mark, name, (unit, most) in product(marks[1:], watched, MAX_GROWTH.items()):
        assert mark[name][unit] - marks[0][name][unit] <= most, (name, unit)


def churn(server, cases, spared, rng, seconds, requests):
    """In a long run, faults are further apart, or starting workers would take all the CPU.

    A run goes on past its time until it has served its requests, every role has had a fault,
    clients have felt them, and pages have been loaded.
    """
    stop, doomed, pause_s = threading.Event(), set(), min(seconds / 2, 90)
    jobs = [partial(client, server, cases, doomed)] * CLIENTS
    for role in ROLES:
        jobs.append(partial(harass, server, role, spared, doomed, pause_s))
    tallies = [Counter() for _ in jobs]

    def is_over():
        if any(job.done() for job in running):  # it has failed
            return True
        awaited = *ROLES, "adapted", "left early", "cut off with a router"
        awaited += "tokens from peer", "tokens from disk"
        has_seen_all = all(any(seen[name] for seen in tallies) for name in awaited)
        has_served = sum(seen["requests"] for seen in tallies) >= requests
        return has_seen_all and has_served and ask(partial(server.count, "resumes"))

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [
            pool.submit(job, seen, random.Random(rng.random()), stop)
            for job, seen in zip(jobs, tallies, strict=True)
        ]
        try:
            wait(running, seconds, FIRST_EXCEPTION)
            until(is_over, seconds=180 + requests * SLOWEST_REQUEST_S)
        finally:
            stop.set()
    for job in running:
        job.result()
    return sum(tallies, Counter())
