"""Time the hand-off, from the end of a prompt to its first token, beside seven running streams.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/cluster/handoff.py [MODEL] [serve options]
"""

import argparse
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[2]))
from lib.serving import Server, metrics, serve, token_times, tokens
from lib.tables import spread

STREAMS, STREAM_PROMPT = 7, 16


def prompt(length: int) -> list[int]:
    return random.choices(range(1000), k=length)


@contextmanager
def busy(server: Server) -> Iterator[list[float]]:
    """Keep the streams running, and yield the token times of one of them."""
    times: list[list[float]] = [[] for _ in range(STREAMS)]
    done = threading.Event()

    def stream(arrivals: list[float]) -> None:
        outputs = server.settings["max_model_len"] - STREAM_PROMPT
        for at in tokens(server, prompt(STREAM_PROMPT), outputs):
            arrivals.append(at)
            if done.is_set():
                return

    threads = [threading.Thread(target=stream, args=[each], daemon=True) for each in times]
    for thread in threads:
        thread.start()
    while not all(len(each) > 1 for each in times):
        assert all(thread.is_alive() for thread in threads), "a stream ended early"
        time.sleep(0.05)
    yield times[0]
    assert all(thread.is_alive() for thread in threads), "a stream ended early"
    done.set()
    for thread in threads:
        thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=9)
    args, options = parser.parse_known_args()

    handoffs, steps, rates = [], [], []
    with serve(*options) as server, busy(server) as arrivals:
        for _ in range(args.rounds):
            time.sleep(0.3)  # workers report their counters five times a second
            before, began, since = metrics(server), time.perf_counter(), len(arrivals)
            (first,) = token_times(server, prompt(args.prompt), 1)
            steps.append(median(b - a for a, b in pairwise(arrivals[since:])) * 1e3)
            time.sleep(2 * steps[-1] / 1e3 + 0.3)
            spent = metrics(server) - before
            # All the time outside the router counts against the hand-off, the request's way in too.
            outside = first - began - spent["time_to_first_token_seconds_sum"]
            handoffs.append((spent["request_transfer_time_seconds_sum"] + outside) * 1e3)
            rates.append(spent["transfer_bytes_total"] / spent["transfer_seconds_total"] / 1e9)
    print(f"end of the prompt to the first token: {spread(handoffs)} ms")
    print(f"a decode step: {spread(steps)} ms")
    print(f"in steps: {spread([a / b for a, b in zip(handoffs, steps, strict=True)], 2)}")
    print(f"{spent['transfer_bytes_total'] / 1e6:.0f} MB at {spread(rates, 2)} GB/s")


if __name__ == "__main__":
    main()
