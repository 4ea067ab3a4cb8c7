"""Compare --auto-roles with every fixed ratio, on simulated workers that take a GPU's times.

The routers and the supervisor are real. Run it on a quiet machine; it takes about eight minutes.
"""

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from lib.clients import Shape, sending
from lib.serving import get, post
from lib.simulation import simulated_cluster
from lib.tables import markdown
from lib.timed_workers import TimedWorker

WORKERS, SETTLE_S = 8, 30
PHASES = {"long prompts": Shape(96, 4000, 20), "long replies": Shape(384, 100, 150)}


def prefills(server: object) -> int:
    return json.loads(get(server, "/cluster"))["settings"]["prefill"]


def rate(counts: Counter, seconds: float) -> float:
    before, began = counts["tokens"], time.perf_counter()
    time.sleep(seconds)
    return (counts["tokens"] - before) / (time.perf_counter() - began)


def fixed_rates(seconds: float) -> dict[str, dict[int, float]]:
    rates = {name: {} for name in PHASES}
    with simulated_cluster(TimedWorker, prefill=4, decode=4) as server:
        for name, shape in PHASES.items():
            with sending(server.url, shape) as counts:
                for prefill in range(1, WORKERS):
                    post(server, "/cluster/scale", prefill=prefill, decode=WORKERS - prefill)
                    time.sleep(seconds)
                    rates[name][prefill] = rate(counts, seconds)
    return rates


def follow(server: object, shape: Shape, seconds: int) -> tuple[list[float], list[int]]:
    """Return the tokens of each second, and the prefill workers after it."""
    with sending(server.url, shape) as counts:
        rates, shapes = zip(
            *((rate(counts, 1), prefills(server)) for _ in range(seconds)), strict=True
        )
    return list(rates), list(shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phase-seconds", type=int, default=120)
    parser.add_argument("--fixed-seconds", type=float, default=6)
    args, rows = parser.parse_args(), []
    fixed = fixed_rates(args.fixed_seconds)
    print({name: {n: round(each) for n, each in own.items()} for name, own in fixed.items()})
    with simulated_cluster(TimedWorker, prefill=4, decode=4, auto_roles=True) as server:
        for name in (*PHASES, next(iter(PHASES))):
            first, best = prefills(server), max(fixed[name], key=fixed[name].get)
            rates, shapes = follow(server, PHASES[name], args.phase_seconds)
            steps = zip([first, *shapes], shapes, strict=False)
            moves = [f"{new} at {at} s" for at, (old, new) in enumerate(steps, 1) if new != old]
            ratios = (sum(own) / len(own) / fixed[name][best] for own in (rates, rates[SETTLE_S:]))
            rows.append([name, str(best), ", ".join(moves), *(f"{each:.2f}" for each in ratios)])
    header = ["phase", "best fixed prefills", "moves", "over the best", f"after {SETTLE_S} s"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
