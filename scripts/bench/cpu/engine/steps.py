"""Measure how far one core's prefill and decode steps are from its limits, and where the time goes.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/engine/steps.py [MODEL] [OPTIONS]
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # read at import

import argparse
import random
import sys
import time
import timeit
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch

from stage.api import PAGE_TOKENS, Request, SamplingParams
from stage.devices.cpu import CpuDevice
from stage.engine import Engine
from stage.kernels.cpu import graph, onednn
from stage.kernels.quantization import EIGHT_BIT_TYPES
from stage.models.checkpoint import find_checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.rates import best_rate, memory_rate
from lib.tables import markdown, spread

STEPS = 20
spent: Counter[str] = Counter()


def account(parts: dict[str, str]) -> None:
    """Time these kernels while `spent` is not empty. A graph's jobs then run one by one."""
    bind, run, part_of = graph.bind, graph.POOL.run, {}

    def named(kernel: Any, *arguments: Any) -> Any:
        jobs = bind(kernel, *arguments)
        part_of[jobs[0, 0]] = parts.get(kernel.__qualname__.rpartition(".")[2])
        return jobs

    def timed(jobs: Any) -> None:
        for index in range(len(jobs)):
            began = time.perf_counter()
            run(jobs[index : index + 1])
            spent[part_of[jobs[index, 0]]] += time.perf_counter() - began

    graph.bind = named
    graph.POOL.run = lambda jobs: timed(jobs) if spent else run(jobs)


def machine_limits(dtype: torch.dtype) -> tuple[float, float]:
    """Return oneDNN's FLOP/s on a large matmul, and the bytes a second of a sequential read."""
    x = torch.randn(1024, 1024).to(dtype)
    multiply = onednn.OneDnnLinear(x, None)
    return best_rate(2 * 1024**3, lambda: multiply(x)), memory_rate()


def add(engine: Engine, length: int, outputs: int, seed: int | None = None) -> None:
    prompt = tuple(random.Random(seed).choices(range(1000), k=length))
    engine.add(Request(str(random.random()), prompt, SamplingParams(outputs, temperature=0)))


def measure(work: Callable[[], object], repeats: int) -> Counter[str]:
    """Return the seconds of the work as it usually runs, and then those of its kernels."""
    spent.clear()
    seconds = timeit.timeit(work, number=repeats)
    spent["all"] = seconds
    timeit.timeit(work, number=repeats)
    return Counter({part: each / repeats for part, each in spent.items()})


def prefill(engine: Engine, length: int) -> Counter[str]:
    def prompt() -> None:
        add(engine, length, 0)
        while engine.requests:
            engine.step()

    return measure(prompt, 1)


def decode(engine: Engine, streams: int, context: int) -> Counter[str]:
    def step() -> None:
        while not engine.step():
            pass

    for stream in range(streams):  # later rounds find these prompts in the prefix cache
        add(engine, context, 5 * STEPS, seed=context + stream)
    while len(engine.step()) < streams:
        pass
    times = measure(step, STEPS)
    for name in list(engine.requests):
        engine.abort(name)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default=SMOLLM, help="a dense model that is not quantised"
    )
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", choices=EIGHT_BIT_TYPES)
    parser.add_argument("--kv-cache-dtype", choices=EIGHT_BIT_TYPES, default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    account({"matmul": "matmuls", "attend": "attention"})
    checkpoint = find_checkpoint(args.model, None, weights=True)
    low_bits = {"quantization": args.quantization, "kv_cache_dtype": args.kv_cache_dtype}
    stage = Stage(checkpoint, StageSettings(dtype=args.dtype, **low_bits), CpuDevice(2**34))
    engine, config = stage.create_engine(SimpleNamespace(poll=list)), stage.model.config
    dtype = stage.model.kernels.dtype

    layers, head = stage.plan.parameters.active, stage.plan.parameters.head
    width = 2 * config.num_layers * config.head_dim
    stored = min(dtype.itemsize, getattr(torch, config.stored_dtype).itemsize)
    stored = 1 if args.quantization else stored

    def prompt_flops(n: int) -> float:
        return 2 * n * (layers + width * config.num_heads * n / 2)

    def step_bytes(tokens: int) -> float:
        token_bytes = len(stage.profile.groups) * stage.buffers.kv.pages[0].nbytes / PAGE_TOKENS
        return (layers + head) * stored + tokens * token_bytes

    cases = {  # the work, and its FLOPs or its bytes
        "prompt of 1,024 tokens": (lambda: prefill(engine, 1024), prompt_flops(1024), 0),
        "step of 1 stream at 128": (lambda: decode(engine, 1, 128), 0, step_bytes(128)),
        "step of 8 streams at 1,024": (lambda: decode(engine, 8, 1024), 0, step_bytes(8 * 1024)),
    }
    limits, times = [], defaultdict(list)
    for _ in range(args.rounds):
        limits.append(machine_limits(dtype))
        for name, (work, *_) in cases.items():
            times[name].append(work())
    arithmetic, reading = map(max, zip(*limits, strict=True))
    print(f"{stage.settings.dtype}: {arithmetic / 1e9:.0f} GFLOP/s, {reading / 1e9:.1f} GB/s\n")
    rows = []
    for name, (_, flops, size) in cases.items():
        limit = max(flops / arithmetic, size / reading) * 1e3
        parts = [[run[key] * 1e3 for run in times[name]] for key in ("all", "matmuls", "attention")]
        whole, matmuls, attending = map(median, parts)
        figures = (f"{x:,.1f}" for x in (matmuls, attending, whole - matmuls - attending, limit))
        rows.append([name, spread(parts[0]), *figures, f"{limit / whole:.0%}"])
    print(markdown(["work", "ms", "matmuls", "attention", "the rest", "limit", "reached"], rows))


if __name__ == "__main__":
    main()
