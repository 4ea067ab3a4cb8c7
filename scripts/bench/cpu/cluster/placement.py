"""Compare adaptive placement with split and with two replicas, taking turns on three workloads.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/cluster/placement.py azure_conv_2023.csv
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from pdloop.bench import workload

sys.path.append(str(Path(__file__).parents[2]))
from lib.serving import azure_lengths, measure, serve
from lib.tables import markdown, spread

CLIENTS = 8
CLUSTERS = {"split": [], "--both 2": ["--both", 2], "adaptive": ["--placement", "adaptive"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Azure's conversation trace")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    loads = {
        "Azure lengths": lambda: azure_lengths(args.trace),
        "2,048 in, 16 out": lambda: workload.fixed(2048, 16, 12),
        "32 in, 256 out": lambda: workload.fixed(32, 256, 16),
    }

    rates, gaps = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        servers = [(name, stack.enter_context(serve(*flags))) for name, flags in CLUSTERS.items()]
        for _, server in servers:
            measure(server, workload.fixed(128, 16, 2), 2)
        for title, make in loads.items():
            for _ in range(args.rounds):
                load = make()
                for name, server in servers:
                    summary = measure(server, load, CLIENTS)
                    rates[title, name].append(summary.requests_per_s)
                    gaps[title, name].append(summary.gap_ms.p99)
                servers = [*servers[1:], servers[0]]

    rows = [[*key, spread(rates[key], 3), spread(gaps[key], 0)] for key in rates]
    print(markdown(["workload", "cluster", "requests/s", "gap p99, ms"], sorted(rows)), end="\n\n")
    for title in loads:
        rate, gap = ({name: median(f[title, name]) for name in CLUSTERS} for f in (rates, gaps))
        print(
            f"{title}: adaptive has {rate['adaptive'] / max(rate['split'], rate['--both 2']):.0%} "
            f"of the better throughput, and {gap['adaptive'] / gap['--both 2']:.2f} times "
            "the gap of --both 2"
        )


if __name__ == "__main__":
    main()
