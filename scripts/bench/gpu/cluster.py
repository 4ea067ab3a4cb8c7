"""A prefill and a decode worker against two replicas, on the first two GPUs or sharing one.

scripts/check_gpu.sh runs it. Options that it does not know go to `pdloop serve`.
"""

import argparse
import sys
import time
from pathlib import Path

from pdloop.bench import workload

sys.path.append(str(Path(__file__).parents[1]))
from lib import OURO_SHAPE
from lib.serving import measure, metrics, serve
from lib.tables import markdown, report, spread

CLUSTERS = {"split": [], "--both 2": ["--both", 2]}
SHAPES = [(512, 64), (32, 128)]
CLIENTS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=OURO_SHAPE)
    parser.add_argument("--rounds", type=int, default=3)
    args, options = parser.parse_known_args()
    common = [args.model, "--device", "cuda", "--load-format", "dummy", "--kv-tokens", 12288]
    common += ["--set", "stage.tuning_budget_s=0"]  # it takes what earlier starts have tuned

    rows, spent = [], {}
    for name, flags in CLUSTERS.items():  # one at a time, since each needs the memory
        with serve(*common, *flags, *options) as server:
            measure(server, workload.fixed(128, 16, 2, vocab_size=256), 2)
            for inputs, outputs in SHAPES:
                runs = [
                    measure(server, workload.fixed(inputs, outputs, 32, vocab_size=256), CLIENTS)
                    for _ in range(args.rounds)
                ]
                figures = [(run.requests_per_s, run.gap_ms.p99, run.ttft_ms.p50) for run in runs]
                cells = map(spread, zip(*figures, strict=True))
                rows.append([f"{inputs} in, {outputs} out", name, *cells])
            time.sleep(0.5)  # workers report their counters five times a second
            spent[name] = metrics(server)
    header = ["workload", "cluster", "requests/s", "gap p99, ms", "first token, ms"]
    print(markdown(header, sorted(rows)))
    size, seconds = (spent["split"][f"transfer_{unit}_total"] for unit in ("bytes", "seconds"))
    print(f"\nhand-off: {size / 1e9:.2f} GB at {size / seconds / 1e9:.1f} GB/s")
    report("hand-off in a cluster", f"{size / seconds / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
