"""Offer SmolLM2 ten times the requests that it can carry.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/cluster/overload.py
"""

import argparse
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pdloop.bench.runner import run
from pdloop.bench.workload import fixed

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, get, measure, metrics, serve
from lib.tables import spread

SHAPE = 64, 16


def watch_health(server: Server, stop: threading.Event) -> list[float]:
    milliseconds = []
    while not stop.wait(0.1):
        began = time.perf_counter()
        get(server, "/health")
        milliseconds.append(1e3 * (time.perf_counter() - began))
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--max-waiting", type=int, default=64)
    args = parser.parse_args()
    with serve(SMOLLM, "--set", f"router.max_waiting={args.max_waiting}") as server:
        capacity = measure(server, fixed(*SHAPE, 128), clients=32).requests_per_s
        load, stop = fixed(*SHAPE, round(10 * capacity * args.seconds)), threading.Event()
        with ThreadPoolExecutor() as pool:
            health = pool.submit(watch_health, server, stop)
            try:
                result = run(server.url, load, rate=10 * capacity)
            finally:
                stop.set()
        resumes = metrics(server)["resumes_total"]
    summary = result.summary
    print(f"32 clients get {capacity:.1f} requests/s; offered ten times that:")
    print(f"{summary.completed} finished, {summary.requests_per_s:.1f}/s; {summary.failures}")
    print(f"{resumes:.0f} were resumed")
    refusals = [1e3 * (each.end_s - each.start_s) for each in result.requests if each.failure]
    print(f"a refusal took {spread(refusals)} ms; /health took {spread(health.result())} ms")


if __name__ == "__main__":
    main()
