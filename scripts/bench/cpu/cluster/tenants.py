"""Measure a light tenant's first token under floods, and the device time of saturating tenants.

Run it on a quiet machine: .venv/bin/python scripts/bench/cpu/cluster/tenants.py
Further options go to `pdloop serve`.
"""

import argparse
import json
import random
import sys
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.clients import Shape, sending
from lib.launching import Launched
from lib.serving import get, serve, workers
from lib.tables import markdown

FLOODS = {
    "long prompts": Shape(32, 1500, 4),
    "long replies": Shape(256, 8, 1000),
    "mixed, at priority -100": Shape(128, 200, 100, priority=-100),
    "64 choices each": Shape(16, 30, 200, n=64),
    "short, beyond the waiting limit": Shape(700, 12, 2),
}
LIGHT = Shape(1, 16, 4)
PAIRS = {  # of the tenants with the weights 3 and 1
    "replies": (Shape(96, 4, 60), Shape(96, 4, 60)),
    "long replies against short": (Shape(96, 4, 200), Shape(96, 4, 20)),
    "short prompts against long": (Shape(16, 60, 1), Shape(16, 600, 1)),
}
TENANTS = {
    "three": {"keys": ["k3"], "weight": 3},
    "one": {"keys": ["k1"]},
    "light": {"keys": ["kl"]},
}
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def first_token_s(server: Launched) -> float:
    """A refusal raises, and so ends the benchmark."""
    headers, began = {"Authorization": "Bearer kl"}, time.perf_counter()
    request = urllib.request.Request(f"{server.url}/v1/completions", LIGHT.body(9999), headers)
    with _open(request) as stream:
        next(line for line in stream if b'"choices"' in line)
        seconds = time.perf_counter() - began
        stream.read()
    time.sleep(random.uniform(0.3, 0.9))
    return seconds


def device_seconds(server: Launched) -> Counter:
    families = text_string_to_metric_families(get(server, "/metrics").decode())
    seconds = Counter()
    for sample in next(each for each in families if "tenant_device" in each.name).samples:
        seconds[sample.labels["role"], sample.labels["tenant"]] += sample.value
    return seconds


def settle(server: Launched) -> None:
    while any(each["requests"] for each in workers(server)):
        time.sleep(0.2)


def floods(server: Launched, samples: int) -> str:
    rows = []
    for name, shape in FLOODS.items():
        settle(server)
        alone = median(first_token_s(server) for _ in range(samples))
        with sending(server.url, shape, "k1") as flood:
            time.sleep(10)
            times = sorted(first_token_s(server) for _ in range(samples))
        ratios = (f"{each / alone:.1f}" for each in (median(times), times[-1]))
        rows.append([name, f"{1e3 * alone:.0f}", *ratios, str(flood[429])])
    return markdown(["flood", "alone, ms", "median over that", "longest", "the flood's 429s"], rows)


def cost(server: Launched, seconds: float) -> str:
    """Return what a flood gets while the light tenant is there, over what it gets alone."""
    rows = []
    for name, shape in ("prompts", Shape(8, 300, 1)), ("replies", Shape(64, 4, 100)):
        rates, unit = [], "requests" if name == "prompts" else "tokens"
        with sending(server.url, shape, "k1") as flood:
            time.sleep(35)  # until the light tenant is forgotten
            for is_there in (False, True):
                before, began = flood[unit], time.perf_counter()
                while time.perf_counter() < began + seconds:
                    if is_there:
                        first_token_s(server)
                    time.sleep(4)
                rates.append((flood[unit] - before) / (time.perf_counter() - began))
        rows.append([name, f"{rates[1] / rates[0]:.2f}"])
    return markdown(["flood", "its throughput beside a light tenant, over that alone"], rows)


def weights(server: Launched, seconds: float) -> str:
    rows = []
    for name, shapes in PAIRS.items():
        settle(server)
        with ExitStack() as running:
            for shape, key in zip(shapes, ("k3", "k1"), strict=True):
                running.enter_context(sending(server.url, shape, key))
            time.sleep(10)
            before = device_seconds(server)
            time.sleep(seconds)
            used = device_seconds(server) - before
        role = "prefill" if "prompts" in name else "decode"
        rows.append([name, f"{used[role, 'three'] / used[role, 'one']:.2f}"])
    return markdown(["load", "device time at weights of 3 and 1"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["floods", "weights", "cost"])
    parser.add_argument("--samples", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=30)
    args, options = parser.parse_known_args()
    options += ["--set", f"tenants={json.dumps(TENANTS)}", "--admin-key", "ka"]
    options += ["--set", "router.max_waiting=512", "--log-level", "warning"]
    with serve(SMOLLM, *options, key="ka") as server:
        for part, size in (floods, args.samples), (weights, args.seconds), (cost, args.seconds):
            if part.__name__ in args.parts:
                print(part(server, size), flush=True)


if __name__ == "__main__":
    main()
