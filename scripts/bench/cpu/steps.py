"""Measure how far one core's prefill and decode steps are from its limits, and where the time goes.

Run it on a quiet machine: .venv/bin/python scripts/bench/cpu/steps.py [MODEL] [--dtype NAME]
"""

import os

os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")  # read at import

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

import torch

from stage.api import Request, SamplingParams
from stage.devices.cpu import CpuDevice
from stage.engine import Engine
from stage.kernels.cpu import attention, linear, memory, onednn
from stage.models.checkpoint import find_checkpoint
from stage.settings import StageSettings
from stage.startup import Stage

sys.path.append(str(Path(__file__).parents[1]))
from lib import SMOLLM
from lib.tables import markdown, spread

ROUNDS, STEPS = 5, 20
spent: Counter[str] = Counter()


def account(module: object, kernel: str, part: str) -> None:
    function = getattr(module, kernel)

    def timed(*arguments: object) -> None:
        began = time.perf_counter()
        function(*arguments)
        spent[part] += time.perf_counter() - began

    setattr(module, kernel, timed)


def best_rate(amount: float, work: Callable[[], object]) -> float:
    return amount / min(timeit.repeat(work, repeat=5, number=1))


def machine_limits(dtype: torch.dtype) -> tuple[float, float]:
    """Return oneDNN's FLOP/s on a large matmul, and the bytes a second of a sequential read."""
    x = torch.randn(1024, 1024).to(dtype)
    multiply = onednn.OneDnnLinear(x, None)
    block = memory.allocate((2**27,), torch.int32).fill_(1).numpy()
    return best_rate(2 * 1024**3, lambda: multiply(x)), best_rate(block.nbytes, block.max)


def add(engine: Engine, length: int, outputs: int) -> None:
    prompt = tuple(random.choices(range(1000), k=length))
    engine.add(Request(str(random.random()), prompt, SamplingParams(outputs, temperature=0)))


def prefill(engine: Engine, length: int) -> Counter[str]:
    add(engine, length, 0)
    spent.clear()
    began = time.perf_counter()
    while engine.requests:
        engine.step()
    return spent + Counter(all=time.perf_counter() - began)


def decode(engine: Engine, streams: int, context: int) -> Counter[str]:
    for _ in range(streams):
        add(engine, context, 4 * STEPS)
    while len(engine.step()) < streams:
        pass
    spent.clear()
    began = time.perf_counter()
    for _ in range(STEPS):
        while not engine.step():
            pass
    total = spent + Counter(all=time.perf_counter() - began)
    for name in list(engine.requests):
        engine.abort(name)
    return Counter({part: seconds / STEPS for part, seconds in total.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM, help="a dense model")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    account(linear, "_matmul", "matmuls")
    account(attention, "_attend", "attention")
    checkpoint = find_checkpoint(args.model, None, weights=True)
    stage = Stage(checkpoint, StageSettings(dtype=args.dtype), CpuDevice(2**34))
    engine, config = stage.create_engine(SimpleNamespace(poll=list)), stage.model.config
    dtype = stage.model.kernels.dtype

    head = config.vocab_size * config.hidden_size
    layers = config.parameters - head * (1 if config.tie_embeddings else 2)
    width = 2 * config.num_layers * config.head_dim
    stored = min(dtype.itemsize, getattr(torch, config.stored_dtype).itemsize)

    def prompt_flops(n: int) -> float:
        return 2 * n * (layers + width * config.num_heads * n / 2)

    def step_bytes(tokens: int) -> float:
        return (layers + head) * stored + tokens * width * config.num_kv_heads * dtype.itemsize

    cases = {  # the work, and its FLOPs or its bytes
        "prompt of 1,024 tokens": (lambda: prefill(engine, 1024), prompt_flops(1024), 0),
        "step of 1 stream at 128": (lambda: decode(engine, 1, 128), 0, step_bytes(128)),
        "step of 8 streams at 1,024": (lambda: decode(engine, 8, 1024), 0, step_bytes(8 * 1024)),
    }
    limits, times = [], defaultdict(list)
    for _ in range(ROUNDS):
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
