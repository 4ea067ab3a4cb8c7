"""Measure throughput with ten times the clients, and then each worker's peak memory.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/cluster/load.py azure_conv_2023.csv
"""

import argparse
import re
import sys
from pathlib import Path

import torch

from stage.api import PAGE_TOKENS
from stage.cache.layout import PageLayout
from stage.models import model_class
from stage.models.checkpoint import find_checkpoint

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import azure_lengths, measure, metrics, serve

CLIENTS = 8


def peak_bytes(pid: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Azure's conversation trace")
    parser.add_argument("--requests", type=int, default=100, help="enough to fill the pools")
    args = parser.parse_args()
    checkpoint = find_checkpoint(SMOLLM, None, weights=True)
    config = model_class(checkpoint.config["model_type"]).read_config(checkpoint.config)
    weights = sum((checkpoint.folder / name).stat().st_size for name in checkpoint.weight_files)

    with serve(SMOLLM) as server:
        for clients in (CLIENTS, 10 * CLIENTS):
            load = azure_lengths(args.trace, args.requests)
            summary = measure(server, load, clients)
            print(
                f"{clients} clients: {summary.requests_per_s:.3f} requests/s, "
                f"gap p99 {summary.gap_ms.p99:.0f} ms, "
                f"{metrics(server)['num_preemptions_total']:.0f} preemptions so far",
                flush=True,
            )
        if 2 * summary.input_tokens < server.settings["kv_tokens"]:
            sys.exit("the pools were not filled, so their memory is unknown; raise --requests")
        element = getattr(torch, server.settings["dtype"]).itemsize
        layout = PageLayout(config.num_layers, config.num_kv_heads, config.head_dim, element)
        pool = server.settings["kv_tokens"] // PAGE_TOKENS * layout.page_bytes
        for worker in server.workers:
            rest = peak_bytes(worker["pid"]) - weights - pool
            print(
                f"{worker['id']} at its peak: {weights / 1e6:.0f} MB of weights, "
                f"{pool / 1e6:.0f} MB of pool and {rest / 1e6:.0f} MB more"
            )


if __name__ == "__main__":
    main()
