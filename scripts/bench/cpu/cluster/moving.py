"""Measure the longest pause of SmolLM2's streams when their decode worker is drained.

Two decode workers have eight streams each, and those of one move to the other. Name a checkout of
another version to compare with it. Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/cluster/moving.py [--against CHECKOUT] [serve options]
"""

import argparse
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, metrics, post, serve, tokens, workers
from lib.tables import markdown, spread

SHAPES = {"drain": {"decode": 1}, "role": {"prefill": 2, "decode": 1}}
SETTLING = 16  # the tokens that each stream makes before the change, and after it
SPARE = 1024  # tokens for the streams that start first, and so run ahead of the others


class Move(NamedTuple):
    streams: int
    length: float  # the mean of all streams' tokens
    gap_s: float  # the median, before the change
    pause_s: float


def move(server: Server, prompts: list[list[int]], outputs: int, shape: dict[str, int]) -> Move:
    """Change the shape once the streams have made so many tokens on average."""
    streams: list[list[float]] = [[] for _ in prompts]
    is_over = threading.Event()

    def read(prompt: list[int], times: list[float]) -> None:
        for at in tokens(server, prompt, outputs + SPARE):
            times.append(at)
            if is_over.is_set():
                return

    def wait_until(holds: Callable[[], bool]) -> None:
        while not holds():
            if ended := next((job for job in jobs if job.done()), None):
                sys.exit(f"a stream ended early: {ended.exception() or 'it had no more tokens'}")
            time.sleep(0.05)

    # With the prompts cached, the streams start together, however slow the prefill worker is.
    post(server, "/v1/completions", prompt=prompts, max_tokens=1)
    with ThreadPoolExecutor(len(prompts)) as pool:
        jobs = [pool.submit(read, *job) for job in zip(prompts, streams, strict=True)]
        try:
            wait_until(lambda: min(map(len, streams)) > SETTLING)
            wait_until(lambda: mean(map(len, streams)) >= outputs)
            had = {each["id"]: each["requests"] for each in decode_workers(server)}
            made = [len(each) for each in streams]
            post(server, "/cluster/scale", **shape)
            changed = time.perf_counter()
            wait_until(lambda: all(each[-SETTLING] > changed for each in streams))
        finally:
            is_over.set()
    (kept,) = decode_workers(server)
    if not (moved := len(streams) - had[kept["id"]]) or metrics(server)["resumes_total"]:
        sys.exit("no stream was on the worker that left, or a worker failed")
    gaps = [[b - a for a, b in pairwise(each)] for each in streams]
    before = (gap for own, n in zip(gaps, made, strict=True) for gap in own[n - SETTLING : n - 1])
    after = (gap for own, n in zip(gaps, made, strict=True) for gap in own[n - 1 :])
    return Move(moved, len(prompts[0]) + mean(made), median(before), max(after))


def decode_workers(server: Server) -> list[dict]:
    return [each for each in workers(server) if each["role"] == "decode"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--against", type=Path, help="a checkout, run with this environment")
    parser.add_argument("--change", choices=SHAPES, default="drain")
    parser.add_argument("--streams", type=int, default=8, help="on each decode worker")
    parser.add_argument("--prompt", type=int, default=1500)
    parser.add_argument("--outputs", type=int, default=500, help="made before the change")
    parser.add_argument("--rounds", type=int, default=1)
    args, options = parser.parse_known_args()
    if args.against and not (args.against / "pdloop/__main__.py").is_file():
        parser.error(f"--against {args.against} is not a checkout of pdloop")
    checkouts = {"this checkout": Path(__file__).parents[4]}
    checkouts |= {str(args.against): args.against} if args.against else {}
    # Each pool has room for all, so the prefill worker still has every prompt cached.
    pool = 2 * args.streams * (args.prompt + args.outputs + SPARE)
    options = [SMOLLM, "--prefill", 1, "--decode", 2, "--kv-tokens", pool, *options]

    moves = defaultdict[str, list[Move]](list)
    for _ in range(args.rounds):
        prompts = [random.choices(range(20000), k=args.prompt) for _ in range(2 * args.streams)]
        for name, checkout in checkouts.items():
            with serve(*options, checkout=checkout) as server:
                moves[name].append(move(server, prompts, args.outputs, SHAPES[args.change]))
    header = ["version", "streams moved", "tokens each", "a gap before, s", "longest pause, s"]
    rows = [
        [name, *map(spread, zip(*own, strict=True), (0, 0, 2, 2))] for name, own in moves.items()
    ]
    print(markdown(header, rows))
    if args.against:
        ratios = [new.pause_s / old.pause_s for new, old in zip(*moves.values(), strict=True)]
        print(f"\nThe pause is {spread(ratios, 2)} of that of {args.against}.")


if __name__ == "__main__":
    main()
