"""Measure what a dead or frozen worker costs six streams of SmolLM2 in float32.

Run it on a quiet machine: .venv/bin/python scripts/bench/cpu/faults.py
"""

import argparse
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from lib import SMOLLM
from lib.serving import Server, chunks, metrics, serve, workers

STREAMS, PROMPT, OUTPUTS = 6, 200, 64

Stream = list[tuple[float, int]]  # each token, and the seconds from the start until it came


def run(server: Server, prompts: list[list[int]], role: str = "", how: int = 0) -> list[Stream]:
    """Hit prefill in the middle of the first prompt, or decode once every stream is running."""
    streams: list[Stream] = [[] for _ in prompts]
    victims = [worker["pid"] for worker in workers(server) if worker["role"] == role]
    began = time.perf_counter()

    def read(prompt: list[int], stream: Stream) -> None:
        for chunk in chunks(server, prompt, OUTPUTS, return_token_ids=True):
            stream.append((time.perf_counter() - began, *chunk["choices"][0]["token_ids"]))

    with ThreadPoolExecutor(STREAMS) as pool:
        jobs = [pool.submit(read, *job) for job in zip(prompts, streams, strict=True)]
        time.sleep(0.25)
        while role == "decode" and min(map(len, streams)) < 4:
            time.sleep(0.01)
        for pid in victims:
            os.kill(pid, how)
    for job in jobs:
        job.result()
    while any(worker["state"] != "ready" for worker in workers(server)):
        time.sleep(0.2)
    return streams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    prompts = [random.choices(range(1000, 20000), k=PROMPT) for _ in range(STREAMS)]
    # With no cache, the same prompts cost the same each time, and a resume gets no help.
    with serve(SMOLLM, "--dtype", "float32", "--no-enable-prefix-caching") as server:
        run(server, prompts)
        for role in ("decode", "prefill"):
            for how in (signal.SIGKILL, signal.SIGSTOP):
                pauses, delays = [], []
                for _ in range(args.rounds):
                    calm, resumes = run(server, prompts), metrics(server)["resumes_total"]
                    hit = run(server, prompts, role, how)
                    if [[t for _, t in each] for each in hit] != [[t for _, t in s] for s in calm]:
                        sys.exit(f"{how.name} to {role} changed a token")
                    if metrics(server)["resumes_total"] == resumes:
                        sys.exit(f"{how.name} to {role} hit no request")
                    pauses.append(max(b - a for each in hit for (a, _), (b, _) in pairwise(each)))
                    firsts = (sorted(each[0][0] for each in streams) for streams in (calm, hit))
                    delays.append(max(late - early for early, late in zip(*firsts, strict=True)))
                print(
                    f"{how.name} to {role}: the same tokens; in each round, the longest pause was",
                    *(f"{pause:.1f}" for pause in pauses),
                    "s, and first tokens were late by up to",
                    *(f"{delay:.1f}" for delay in delays),
                    "s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
