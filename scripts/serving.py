"""For the benchmarks: a cluster in a child process, and a client that times its tokens."""

import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@dataclass
class Server:
    url: str
    pid: int
    startup_s: float
    settings: dict
    workers: list[dict]


@contextmanager
def serve(*options: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "pdloop", "serve", "--port", "0", *map(str, options)]
    began, line = time.perf_counter(), ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if "ready at" in line:
                    break
            else:
                sys.exit(line)
            url, startup_s = line.split()[-1], time.perf_counter() - began
            cluster = json.load(_open(f"{url}/cluster"))
            yield Server(url, process.pid, startup_s, cluster["settings"], cluster["workers"])
        finally:
            process.terminate()


def token_times(server: Server, prompt: list[int], outputs: int, **fields: object) -> list[float]:
    """When each token of one greedy stream arrived."""
    body = {"prompt": prompt, "max_tokens": outputs, "temperature": 0, "ignore_eos": True}
    data = json.dumps(body | fields | {"stream": True}).encode()
    with _open(f"{server.url}/v1/completions", data) as stream:
        times = [time.perf_counter() for line in stream if b'"choices"' in line]
    if len(times) != outputs:
        sys.exit(f"a stream broke after {len(times)} of {outputs} tokens")
    return times


def token_gaps(server: Server, prompt: list[int], outputs: int) -> list[float]:
    return [later - earlier for earlier, later in pairwise(token_times(server, prompt, outputs))]
