"""The routers' own ceiling on one core, against simulated workers.

Run it on a quiet machine with two cores or more.
"""

import argparse
import asyncio
import json
import os
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from operator import truediv
from pathlib import Path
from statistics import fmean, median, pstdev
from typing import ClassVar, NamedTuple
from urllib.parse import urlsplit

import psutil
import uvloop

sys.path.append(str(Path(__file__).parents[2]))
from lib.serving import get, metrics
from lib.simulation import SimulatedWorker, simulated_cluster
from lib.tables import markdown, spread

# (clients, prompt tokens, output tokens). A router that falls behind writes several tokens at once,
# so the first load, which it may keep up with, costs it the most for each.
LOADS = {
    "256 streams": (256, 512, 256),
    "1,024 streams": (1024, 512, 256),
    "one token each": (64, 512, 1),
}
CORES = sorted(os.sched_getaffinity(0))
PREFIXES = 16  # that prompts begin with, for half their length
MANY_PREFIXES = 2048  # more than one worker's cache holds, so that hits depend on placement
DECODE_WORKER = re.compile(rb'"decode":"([^"]+)"')


class Routers(NamedTuple):
    url: str
    processes: list[psutil.Process]

    @property
    def cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


@contextmanager
def serve(workers: int, **given: object) -> Iterator[Routers]:
    """Give the routers the last core. The supervisor, workers and clients share the others."""
    *others, core = CORES
    os.sched_setaffinity(0, others)
    given |= {"prefill": workers // 2, "decode": workers // 2}
    with simulated_cluster(SimulatedWorker, **given) as simulated:
        routers = Routers(simulated.url, [])
        for each in json.loads(get(routers, "/cluster"))["routers"]:
            routers.processes.append(router := psutil.Process(each["pid"]))
            for thread in router.threads():
                os.sched_setaffinity(thread.id, [core])
        yield routers


class Client(asyncio.Protocol):
    """A client streams request after request. It only counts, to spare the workers' core."""

    tokens = requests = 0
    decoded_by: ClassVar[Counter[bytes]] = Counter()

    def __init__(self, prompt: int, outputs: int, prefixes: int = PREFIXES) -> None:
        self._prompt, self._outputs, self._prefixes = prompt, outputs, prefixes

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._ask(random.randint(1, self._outputs))  # so that streams do not all end together

    def data_received(self, data: bytes) -> None:
        assert b'{"error":' not in data, data
        Client.tokens += data.count(b'"choices"')
        if b'"pdloop"' in data:
            Client.decoded_by.update(DECODE_WORKER.findall(data))
        if data.endswith(b"\r\n0\r\n\r\n") or data == b"0\r\n\r\n":
            Client.requests += 1
            self._ask(self._outputs)

    def _ask(self, outputs: int) -> None:
        half, own = self._prompt // 2, random.randrange(2**14)
        prompt = [random.randrange(self._prefixes)] * half + list(range(own, own + half))
        body = json.dumps({"prompt": prompt, "max_tokens": outputs, "stream": True}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
        self.transport.write(head + body)


async def drive(
    routers: Routers, load: Sequence[int], rounds: int, seconds: float
) -> list[tuple[float, float, float]]:
    """Measure each round's tokens and requests a second, and the load on the routers' core."""
    (clients, *sizes), address, loop = load, urlsplit(routers.url), asyncio.get_running_loop()
    connected = [
        await loop.create_connection(lambda: Client(*sizes), address.hostname, address.port)
        for _ in range(clients)
    ]
    marks = []
    for _ in range(rounds + 1):
        await asyncio.sleep(seconds)
        marks.append((time.perf_counter(), Client.tokens, Client.requests, routers.cpu_s))
    for transport, _ in connected:
        transport.abort()
    await asyncio.sleep(1)
    return [
        tuple((b - a) / (after[0] - before[0]) for a, b in zip(before[1:], after[1:], strict=True))
        for before, after in pairwise(marks)
    ]


def take_turns(
    pair: Sequence[Routers], load: Sequence[int], rounds: int, seconds: float
) -> list[dict]:
    """Return each cluster's figures, with a value for each round."""
    figures: list[dict] = [{"cpu_us": [], "unevenness": [], "hits": []} for _ in pair]
    for number in range(rounds):
        for routers, own in list(zip(pair, figures, strict=True))[:: (-1) ** number]:
            before, Client.decoded_by = metrics(routers), Counter()
            ((tokens, _, busy),) = uvloop.run(drive(routers, load, 1, seconds))
            counted, shares = metrics(routers) - before, Client.decoded_by.values()
            own["cpu_us"].append(1e6 * busy / tokens)
            own["unevenness"].append(pstdev(shares) / fmean(shares))
            own["hits"].append(counted["prefix_cache_hits_total"] / counted["prompt_tokens_total"])
    return figures


def compare(workers: int, rounds: int, seconds: float, loads: dict, **change: object) -> None:
    """Print the figures of the usual cluster, and beside them those with the changed settings."""
    with ExitStack() as running:
        pair = [running.enter_context(serve(workers, **given)) for given in ({}, change)]
        rows = []
        for name, load in loads.items():
            usual, changed = take_turns(pair, load, rounds, seconds)
            ratios = list(map(truediv, changed["cpu_us"], usual["cpu_us"]))
            cells = (
                f"{median(usual[k]):.1%}, {median(changed[k]):.1%}" for k in ("unevenness", "hits")
            )
            rows.append([name, spread(usual["cpu_us"]), spread(ratios, 2), *cells])
    changed_name = ", ".join(f"{key} {value}" for key, value in change.items())
    header = ["load", "µs of CPU a token", f"with {changed_name}, over that"]
    print(markdown([*header, "unevenness of each", "prefix hits of each"], rows))


def ceiling(counts: list[int], rounds: int, seconds: float) -> None:
    rows = []
    for workers in counts:
        with serve(workers) as routers:
            for name, load in LOADS.items():
                tokens, requests, busy = zip(
                    *uvloop.run(drive(routers, load, rounds, seconds)), strict=True
                )
                rates = spread(tokens, 0), spread(requests, 0), f"{median(busy):.0%}"
                rows.append(
                    [str(workers), name, *rates, f"{median(map(truediv, tokens, busy)):,.0f}"]
                )
            if metrics(routers)["resumes_total"]:
                sys.exit("a healthy run has resumed requests")
    header = ["workers", "load", "tokens/s", "requests/s", "of its core", "tokens a second of CPU"]
    print(markdown(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 64, 640])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--logs", action="store_true", help="measure only what the log costs")
    parser.add_argument("--routers", type=int, help="only compare this many routers with one")
    args = parser.parse_args()
    sizes = args.workers[0], args.rounds, args.seconds
    if args.logs:
        compare(*sizes, LOADS, log_level="warning")
    elif args.routers:
        loads = {
            "1,024 streams": LOADS["1,024 streams"],
            "short replies": (256, 512, 16, MANY_PREFIXES),
        }
        compare(*sizes, loads, routers=args.routers)
    else:
        ceiling(args.workers, args.rounds, args.seconds)


if __name__ == "__main__":
    main()
