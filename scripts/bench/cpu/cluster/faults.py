"""Measure what a dead or frozen worker costs streams of SmolLM2 in float32, and a dead router.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/cluster/faults.py
"""

import argparse
import json
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, chunks, get, metrics, serve, workers
from lib.tables import markdown, spread

PROMPT, OUTPUTS = 200, 64

Stream = list[tuple[float, int]]  # each token, and the seconds from the start until it came


def run(server: Server, prompts: list[list[int]], role: str = "", how: int = 0) -> list[Stream]:
    """Hit prefill in the middle of the first prompt, or decode once every stream is running."""
    streams: list[Stream] = [[] for _ in prompts]
    victims = [worker["pid"] for worker in workers(server) if worker["role"] == role]
    began = time.perf_counter()

    def read(prompt: list[int], stream: Stream) -> None:
        for chunk in chunks(server, prompt, OUTPUTS, return_token_ids=True):
            stream.append((time.perf_counter() - began, *chunk["choices"][0]["token_ids"]))

    with ThreadPoolExecutor(len(prompts)) as pool:
        jobs = [pool.submit(read, *job) for job in zip(prompts, streams, strict=True)]
        time.sleep(0.1)
        while role == "decode" and min(map(len, streams)) < 4:
            time.sleep(0.01)
        for pid in victims:
            os.kill(pid, how)
    for job in jobs:
        job.result()
    while any(each["state"] != "ready" or each["pid"] in victims for each in workers(server)):
        time.sleep(0.2)
    return streams


def delays(
    server: Server, streams: int, role: str, how: signal.Signals, rounds: int
) -> list[float]:
    """Return each round's longest pause, or for prefill its longest delay of a first token."""
    prompts, worst = [random.choices(range(1000, 20000), k=PROMPT) for _ in range(streams)], []
    for _ in range(rounds):
        calm, resumes = run(server, prompts), metrics(server)["resumes_total"]
        hit = run(server, prompts, role, how)
        if [[token for _, token in each] for each in hit] != [[t for _, t in s] for s in calm]:
            sys.exit(f"{how.name} to {role} changed a token")
        if metrics(server)["resumes_total"] == resumes:
            sys.exit(f"{how.name} to {role} hit no request")
        firsts = (sorted(each[0][0] for each in streams) for streams in (calm, hit))
        pauses = (b - a for each in hit for (a, _), (b, _) in pairwise(each))
        lateness = (late - early for early, late in zip(*firsts, strict=True))
        worst.append(max(pauses if role == "decode" else lateness))
    return worst


def wait_after_router_dies(server: Server) -> float:
    """Return how long a new connection waits for its answer, just after a router was killed."""
    routers = json.loads(get(server, "/cluster"))["routers"]
    pids, victim = [worker["pid"] for worker in workers(server)], psutil.Process(routers[0]["pid"])
    victim.kill()
    began = time.perf_counter()
    victim.wait()
    get(server, "/health")
    waited = time.perf_counter() - began
    if [worker["pid"] for worker in workers(server)] != pids:
        sys.exit("a worker ended with its router")
    return waited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, rows = parser.parse_args().rounds, []
    # With no cache, the same prompts cost the same each time, and a resume gets no help.
    options = SMOLLM, "--dtype", "float32", "--no-enable-prefix-caching"
    with serve(*options) as server:
        for streams, role in (1, "decode"), (6, "decode"), (6, "prefill"):
            signals = signal.SIGKILL, signal.SIGSTOP
            worst = (delays(server, streams, role, how, rounds) for how in signals)
            rows.append([role, str(streams), *map(spread, worst)])
        alone = wait_after_router_dies(server)
    with serve(*options, "--routers", 2) as server:
        beside = wait_after_router_dies(server)
    print(markdown(["worker", "streams", "killed, s", "stopped, s"], rows))
    print(
        f"After a router's death, a new connection waits {alone:.2f} s; with two, {beside:.2f} s."
    )


if __name__ == "__main__":
    main()
