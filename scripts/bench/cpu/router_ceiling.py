"""The router's own ceiling on one core, against simulated workers, and the cost of a placement.

Run it on a quiet machine with two cores or more.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from multiprocessing.connection import Connection
from operator import truediv
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

import psutil
import uvloop

from pd import cluster, config
from pd.logs import set_up_logging
from router.dispatch.attempts import Attempts

sys.path.append(str(Path(__file__).parents[1]))
from lib import SMOLLM
from lib.simulation import SimulatedLauncher
from lib.tables import markdown, spread

# (clients, prompt tokens, output tokens). A router that falls behind writes several tokens at once,
# so the first load, which it may keep up with, costs it the most for each.
LOADS = {
    "256 streams": (256, 512, 256),
    "1,024 streams": (1024, 512, 256),
    "one token each": (64, 512, 1),
}
CORES = sorted(os.sched_getaffinity(0))
STEP_S = 0.01
PREFIXES = 16  # that prompts begin with, for half their length


def run_router(workers: int, log_level: str, core: int, rest: set[int], parent: Connection) -> None:
    """Run the router on one core. At each SIGUSR1, send the seconds of the latest placements."""
    seconds, start = [], Attempts.start

    def timed(self: Attempts, generations: list) -> list:
        began = time.thread_time()
        started = start(self, generations)
        seconds.extend([(time.thread_time() - began) / len(started)] if started else [])
        return started

    def send(*_: object) -> None:
        parent.send(seconds)
        seconds.clear()

    Attempts.start = timed
    signal.signal(signal.SIGUSR1, send)
    os.sched_setaffinity(0, [core])
    given = {"prefill": workers // 2, "decode": workers // 2, "log_level": log_level}
    settings = config.load(None, {"model": SMOLLM, "port": 0, "load_format": "dummy", **given})
    with tempfile.TemporaryFile() as log:  # which gets a line for each request
        os.dup2(log.fileno(), sys.stderr.fileno())
    set_up_logging(settings.cluster.logs)
    cluster.serve(
        settings, lambda *_: None, parent.send, lambda *_: SimulatedLauncher(STEP_S, rest)
    )


@contextmanager
def router(workers: int, level: str = "info") -> Iterator[tuple[str, psutil.Process, Connection]]:
    *others, core = CORES
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = workers, level, core, set(others), theirs
    process = context.Process(target=run_router, args=arguments)
    process.start()
    theirs.close()
    os.sched_setaffinity(0, others)
    try:
        yield ours.recv(), psutil.Process(process.pid), ours
    finally:
        os.sched_setaffinity(0, CORES)
        os.kill(process.pid, signal.SIGINT)
        process.join()


class Client(asyncio.Protocol):
    """A client streams request after request. It only counts, to spare the workers' core."""

    tokens = requests = 0

    def __init__(self, prompt: int, outputs: int) -> None:
        self._prompt, self._outputs = prompt, outputs

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._ask(random.randint(1, self._outputs))  # so that streams do not all end together

    def data_received(self, data: bytes) -> None:
        assert b'{"error":' not in data, data
        Client.tokens += data.count(b'"choices"')
        if data.endswith(b"\r\n0\r\n\r\n") or data == b"0\r\n\r\n":
            Client.requests += 1
            self._ask(self._outputs)

    def _ask(self, outputs: int) -> None:
        half, own = self._prompt // 2, random.randrange(2**14)
        prompt = [random.randrange(PREFIXES)] * half + list(range(own, own + half))
        body = json.dumps({"prompt": prompt, "max_tokens": outputs, "stream": True}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
        self.transport.write(head + body)


async def drive(
    url: str, process: psutil.Process, load: tuple[int, int, int], rounds: int, seconds: float
) -> list[tuple[float, float, float]]:
    """Measure each round's tokens and requests a second, and the load on the router's core."""
    (clients, *sizes), address, loop = load, urlsplit(url), asyncio.get_running_loop()
    connected = [
        await loop.create_connection(lambda: Client(*sizes), address.hostname, address.port)
        for _ in range(clients)
    ]
    marks = []
    for _ in range(rounds + 1):
        await asyncio.sleep(seconds)
        busy_s = sum(process.cpu_times()[:2])
        marks.append((time.perf_counter(), Client.tokens, Client.requests, busy_s))
    for transport, _ in connected:
        transport.abort()
    await asyncio.sleep(1)
    return [
        tuple((b - a) / (after[0] - before[0]) for a, b in zip(before[1:], after[1:], strict=True))
        for before, after in pairwise(marks)
    ]


def compare_logs(workers: int, rounds: int, seconds: float) -> None:
    """Print a router's tokens for each second of its core, over those of one that logs nothing."""
    with router(workers) as logging, router(workers, "warning") as quiet:
        rows = []
        for name, load in LOADS.items():
            rates: dict[str, list[float]] = {logging[0]: [], quiet[0]: []}
            for number in range(rounds):
                for url, process, _ in (logging, quiet)[:: (-1) ** number]:
                    ((tokens, _, busy),) = uvloop.run(drive(url, process, load, 1, seconds))
                    rates[url].append(tokens / busy)
            rows.append([name, spread(list(map(truediv, *rates.values())), 2)])
    print(markdown(["load", "with the log, over without"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 64, 640])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--logs", action="store_true", help="measure only what the log costs")
    args = parser.parse_args()
    if args.logs:
        compare_logs(args.workers[0], args.rounds, args.seconds)
        return

    rows = []
    for workers in args.workers:
        with router(workers) as (url, process, pipe):
            for name, load in LOADS.items():
                rates = uvloop.run(drive(url, process, load, args.rounds, args.seconds))
                tokens, requests, busy = zip(*rates, strict=True)
                process.send_signal(signal.SIGUSR1)
                placing = [1e3 * each for each in pipe.recv()]
                costs = f"{median(placing):.2f}", f"{quantiles(placing, n=100)[-1]:.2f}"
                figures = spread(tokens, 0), spread(requests, 0), f"{median(busy):.0%}"
                rows.append([str(workers), name, *figures, *costs])
    header = ["workers", "load", "tokens/s", "requests/s", "of its core", "placement, ms", "p99"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
