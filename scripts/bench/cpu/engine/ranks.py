"""What tensor parallelism costs and saves on a CPU: `speed`, with memory, or `handoff`.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/engine/ranks.py speed
"""

import argparse
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from operator import truediv
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, metrics, serve, token_times
from lib.tables import markdown, spread

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# Each model's pairs of degrees. The rest are compared with the first.
PAIRS = {
    LARGER: [(2, 2), (1, 1), (1, 2), (2, 1), (1, 4), (4, 1), (2, 4)],
    SMOLLM: [(3, 3), (1, 1), (1, 3), (3, 1)],
}
# Only the shape of the KV matters to a hand-off, so the rest is made small.
NARROW = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 64, "vocab_size": 49152}


def prompt(length: int) -> list[int]:
    return random.choices(range(1000), k=length)


def gap_ms(server: Server, streams: int) -> float:
    with ThreadPoolExecutor(streams) as pool:
        times = list(pool.map(lambda _: token_times(server, prompt(16), 32), range(streams)))
    return 1e3 * median(b - a for each in times for a, b in pairwise(each))


def first_token_ms(server: Server, length: int) -> float:
    began = time.perf_counter()
    return 1e3 * (token_times(server, prompt(length), 1)[0] - began)


def megabytes(server: Server, field: str) -> float:
    """Return the largest value of a field of /proc/PID/status among the ranks."""
    lines = (Path(f"/proc/{pid}/status").read_text() for pid in server.workers[0]["pids"])
    return max(int(text.partition(f"{field}:")[2].split()[0]) for text in lines) * 1024 / 1e6


def speed(rounds: int) -> None:
    options = LARGER, "--both", 1, "--kv-tokens", 1024
    works = {
        "gap of 1 stream, ms": lambda server: gap_ms(server, 1),
        "gap of 8 streams, ms": lambda server: gap_ms(server, 8),
        "first token after 512, ms": lambda server: first_token_ms(server, 512),
    }
    with serve(*options) as whole, serve(*options, "-tp", 2) as split:
        rows = []
        for name, field in {
            "once ready, MB": "VmRSS",
            "at the peak of loading, MB": "VmHWM",
        }.items():
            one, two = megabytes(whole, field), megabytes(split, field)
            rows.append(
                [f"a rank's memory {name}", f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}"]
            )
        for name, work in works.items():
            ones, twos = zip(*((work(whole), work(split)) for _ in range(rounds)), strict=True)
            ratios = list(map(truediv, twos, ones))
            rows.append([name, spread(ones, 0), spread(twos, 0), spread(ratios, 2)])
    print(markdown(["", "degree 1", "degree 2", "ratio"], rows))


def handoff_rates(model: str, prefill: int, decode: int, rounds: int) -> list[float]:
    """The first round maps the pools' memory, and is not counted."""
    options = ["--load-format", "dummy", "--hf-overrides", json.dumps(NARROW), "--kv-tokens", 1040]
    options += ["--max-num-batched-tokens", 1024, "--no-enable-prefix-caching"]
    rates = []
    with serve(model, *options, "--prefill-tp", prefill, "--decode-tp", decode) as server:
        for _ in range(1 + rounds):
            before = metrics(server)
            token_times(server, prompt(1024), 1)
            time.sleep(0.3)  # workers report their counters five times a second
            spent = metrics(server) - before
            rates.append(spent["transfer_bytes_total"] / spent["transfer_seconds_total"] / 1e9)
    return rates[1:]


def handoff(rounds: int) -> None:
    rows = []
    for model, pairs in PAIRS.items():
        rates = {pair: handoff_rates(model, *pair, rounds) for pair in pairs}
        for (prefill, decode), each in rates.items():
            ratio = f"{median(each) / median(rates[pairs[0]]):.2f}"
            rows.append([model.partition("/")[2], f"{prefill} to {decode}", spread(each, 1), ratio])
    print(markdown(["KV of", "degrees", "GB/s", "over the first"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "handoff"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    {"speed": speed, "handoff": handoff}[args.what](args.rounds)


if __name__ == "__main__":
    main()
