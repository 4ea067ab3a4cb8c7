"""Running a cluster in a child process, and timing its tokens."""

import json
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import chain
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from pdloop.bench.result import RunSummary
from pdloop.bench.runner import run
from pdloop.bench.workload import Workload, from_trace
from pdloop.client.sse import SseParser

from lib.launching import Launched, launch

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@dataclass(frozen=True)
class Server(Launched):
    settings: dict
    workers: list[dict]
    router_pid: int  # of the first
    key: str = ""


@contextmanager
def serve(*options: object, checkout: Path | None = None, key: str = "") -> Iterator[Server]:
    """Start a cluster, from the code of another checkout if one is given."""
    environment = {"PYTHONPATH": str(checkout.resolve())} if checkout else {}
    # Without -P, the pdloop of the current folder would win over that checkout's.
    command = [sys.executable, "-P", "-m", "pdloop", "serve", *options]
    with (
        tempfile.NamedTemporaryFile() as log,
        launch(command, Path(log.name), environment) as server,
    ):
        cluster = json.loads(get(Server(*astuple(server), {}, [], 0, key), "/cluster"))
        router = cluster["routers"][0]["pid"]
        yield Server(*astuple(server), cluster["settings"], cluster["workers"], router, key)


def get(server: Launched, path: str) -> bytes:
    headers = {"Authorization": f"Bearer {getattr(server, 'key', '')}"}
    with _open(urllib.request.Request(server.url + path, headers=headers)) as response:
        return response.read()


def post(server: Launched, path: str, **body: object) -> dict:
    with _open(server.url + path, json.dumps(body).encode()) as response:
        return json.load(response)


def workers(server: Server) -> list[dict]:
    return json.loads(get(server, "/cluster"))["workers"]


def metrics(server: Server) -> Counter[str]:
    """Return each sample of /metrics, summed over its labels."""
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(get(server, "/metrics").decode()):
        for sample in family.samples:
            totals[sample.name.removeprefix("pdloop_")] += sample.value
    return totals


def azure_lengths(trace: Path, requests: int = 24, skip: int = 1000) -> Workload:
    """Return a stretch of the trace, with new prompts each time."""
    return from_trace(trace, skip=skip, requests=requests, max_len=4096)


def measure(server: Server, load: Workload, clients: int) -> RunSummary:
    summary = run(server.url, load, clients=clients).summary
    if summary.completed != len(load.requests):
        sys.exit(f"only {summary.completed} requests completed; failures: {summary.failures}")
    return summary


def chunks(server: Server, prompt: list[int], outputs: int, **fields: object) -> Iterator[dict]:
    """Yield the chunks of one greedy stream."""
    body = {"prompt": prompt, "max_tokens": outputs, "temperature": 0, "ignore_eos": True}
    data = json.dumps(body | fields | {"stream": True}).encode()
    with _open(f"{server.url}/v1/completions", data) as stream:
        events = chain.from_iterable(map(SseParser().feed, stream))
        yield from (json.loads(data) for data in events if b'"choices"' in data)


def tokens(server: Server, prompt: list[int], outputs: int, **fields: object) -> Iterator[float]:
    """Yield the time at which each token of one greedy stream arrives."""
    for _ in chunks(server, prompt, outputs, **fields):
        yield time.perf_counter()


def token_times(server: Server, prompt: list[int], outputs: int, **fields: object) -> list[float]:
    times = list(tokens(server, prompt, outputs, **fields))
    if len(times) != outputs:
        sys.exit(f"a stream broke after {len(times)} of {outputs} tokens")
    return times
