"""Measure what a cluster costs beyond its matmuls: start-up, idling and one stream's token gap.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/engine/overhead.py [MODEL] [--dtype NAME]
"""

import argparse
import os
import sys
import time
from pathlib import Path
from statistics import median
from timeit import timeit

import numpy as np
import psutil
import torch

from stage.kernels.base import LinearKind
from stage.kernels.cpu import CpuKernels, onednn
from stage.kernels.cpu.graph import POOL
from stage.models import model_class
from stage.models.checkpoint import find_checkpoint

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, serve, token_times
from lib.tables import spread

ROUNDS = 5


def prepacked(server: Server, model: str) -> dict[str, list]:
    """Return every matmul of one token on random weights, as packed by pdloop and by oneDNN."""
    raw = find_checkpoint(model, None, weights=False).config
    config = model_class(raw["model_type"]).read_config(raw)
    dtype, stored = getattr(torch, server.settings["dtype"]), getattr(torch, config.stored_dtype)
    q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    hidden, wide = config.hidden_size, config.intermediate_size
    layer = [(q + 2 * kv, hidden), (hidden, q), (2 * wide, hidden), (hidden, wide)]

    def one_token(pack) -> list:
        def matmul(shape):
            return pack(torch.randn(shape).to(stored)), torch.randn(1, shape[1]).to(dtype)

        layers = [matmul(shape) for shape in layer * config.num_layers]
        return [*layers * config.loops, matmul((config.vocab_size, hidden))]

    kernels = CpuKernels(dtype)
    packed = {
        "pdloop's matmuls": one_token(lambda weight: kernels.linear(weight, None, LinearKind.PLAIN))
    }
    if onednn.is_available(dtype):
        packed["oneDNN's matmuls"] = one_token(lambda w: onednn.OneDnnLinear(w.to(dtype), None))
    return packed


@torch.inference_mode()
def one_row(matmuls: list) -> float:
    return timeit(lambda: [multiply(x) for multiply, x in matmuls], number=1)


def idle_share(pid: int, seconds: float = 10) -> float:
    processes = [psutil.Process(pid), *psutil.Process(pid).children()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(seconds)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()

    with serve(args.model, "--dtype", args.dtype):
        pass  # fills the caches of downloads and kernels
    with serve(args.model, "--dtype", args.dtype, "--set", "cluster.lend_cores=false") as server:
        print(f"{server.settings['dtype']}, ready after {server.ready_s:.1f} s")
        # The matmuls get the cores of the decode worker, which sleeps while they run.
        cores, everywhere = os.sched_getaffinity(server.workers[-1]["pid"]), os.sched_getaffinity(0)
        threads = int(psutil.Process(server.workers[-1]["pid"]).environ()["OMP_NUM_THREADS"])
        POOL.resize(threads)
        torch.set_num_threads(threads)
        baselines = prepacked(server, args.model)
        times = {name: [] for name in ("token gap", *baselines)}
        for _ in range(ROUNDS):
            times["token gap"].append(median(np.diff(token_times(server, [*range(100, 228)], 128))))
            os.sched_setaffinity(0, cores)
            for name, matmuls in baselines.items():
                times[name].append(median(one_row(matmuls) for _ in range(40)))
            os.sched_setaffinity(0, everywhere)
        for name, rounds in times.items():
            ratio = median(times["token gap"]) / median(rounds)
            print(f"{name}: {spread([s * 1e3 for s in rounds])} ms; the gap is {ratio:.2f} times")
        print(f"idle: {idle_share(server.pid):.1%} of a core")


if __name__ == "__main__":
    main()
