"""Measure what early exit gains: against full depth, and with refill against no-refill.

Run it on a quiet machine with 16 GiB free: .venv/bin/python scripts/bench/cpu/engine/exits.py
"""

import argparse
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[2]))
from lib import OURO_SHAPE
from lib.serving import Server, serve, token_times

PROMPT, OUTPUTS = 32, 32


def speeds(server: Server, streams: int, seed: int) -> dict[str, float]:
    """Return tokens a second, from the first token on and from the start of the prompts."""
    rng = random.Random(seed)

    def stream(prompt: int = PROMPT, outputs: int = OUTPUTS):
        tokens = [rng.randrange(1000) for _ in range(prompt)]
        return pool.submit(token_times, server, tokens, outputs, seed=rng.randrange(2**31))

    with ThreadPoolExecutor(streams + 1) as pool:
        # The prompts queue up behind this one, so they share a batch and all decode side by side.
        ahead = stream(prompt=1, outputs=1)
        time.sleep(0.1)
        running = [stream() for _ in range(streams)]
    (began,), times = ahead.result(), [at for each in running for at in each.result()]
    return {
        "decoding": streams * (OUTPUTS - 1) / (max(times) - min(times)),
        "with prompts": streams * OUTPUTS / (max(times) - began),
    }


def compare(streams: int, rounds: int, **servers: Server) -> None:
    """Compare the first server with the second, as they take turns on the same requests."""
    runs = [[speeds(each, streams, seed) for each in servers.values()] for seed in range(rounds)]
    for measure in runs[0][0]:
        first, second = zip(*((a[measure], b[measure]) for a, b in runs), strict=True)
        ratios = [a / b for a, b in zip(first, second, strict=True)]
        print(
            f"{streams} streams, {measure}, {' against '.join(servers)}: "
            f"{median(first):.2f} and {median(second):.2f} tokens/s, "
            f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=OURO_SHAPE)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    trace = [2, 3, 4] * 100
    random.Random(0).shuffle(trace)
    full = [args.model, "--load-format", "dummy", "--kv-tokens", 640, "--no-enable-prefix-caching"]
    traced = [*full, "--set", "stage.exit_mode=trace", "--set", f"stage.exit_trace={trace}"]
    with serve(*traced, "--policy", "refill") as refill:
        with serve(*full, "--policy", "refill") as full_depth:
            compare(1, args.rounds, traced=refill, full_depth=full_depth)
        with serve(*traced, "--policy", "no-refill") as no_refill:
            compare(8, args.rounds, refill=refill, no_refill=no_refill)


if __name__ == "__main__":
    main()
