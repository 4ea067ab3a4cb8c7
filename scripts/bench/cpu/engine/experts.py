"""Compare a mixture of experts with a dense model of the same active size, on one core.

Both have random weights and the shape of Qwen3-30B-A3B, but only a few layers and a small
vocabulary, so that they fit in memory and the layers take nearly all the time.

Run it on a quiet machine with 8 GiB free: .venv/bin/python scripts/bench/cpu/engine/experts.py
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # read at import

import argparse
import random
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from stage.api import Request, SamplingParams
from stage.devices.cpu import CpuDevice
from stage.engine import Engine
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage

sys.path.append(str(Path(__file__).parents[2]))
from lib import EXPERTS_SHAPE
from lib.decoding import decode, steady
from lib.tables import markdown, spread

STEPS, PROMPT = 20, 512


def step_ms(engine: Engine) -> float:
    with steady(engine, 1, 128, SamplingParams(4 * STEPS)):
        began = time.perf_counter()
        decode(engine, STEPS)
        return (time.perf_counter() - began) / STEPS * 1e3


def prompt_ms(engine: Engine) -> float:
    engine.add(Request("prompt", tuple(random.choices(range(8000), k=PROMPT)), SamplingParams(0)))
    began = time.perf_counter()
    while engine.requests:
        engine.step()
    return (time.perf_counter() - began) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    engines = {}
    for family in ("qwen3", "qwen3_moe"):  # the config's intermediate size is that of 8 experts
        shape = {"model_type": family, "num_hidden_layers": args.layers, "vocab_size": 8192}
        settings = StageSettings(
            dtype=args.dtype, load_format="dummy", hf_overrides=shape, kv_tokens=2048
        )
        stage = Stage(Checkpoint(EXPERTS_SHAPE), settings, CpuDevice(2**35))
        engines[family] = stage.create_engine(SimpleNamespace(poll=list))
    rows = []
    for name, work in {
        "step of 1 stream": step_ms,
        f"prompt of {PROMPT} tokens": prompt_ms,
    }.items():
        times = defaultdict(list)
        for _ in range(args.rounds):
            for family, engine in engines.items():
                times[family].append(work(engine))
        ratios = [sparse / dense for dense, sparse in zip(*times.values(), strict=True)]
        rows.append([name, *map(spread, times.values()), spread(ratios, 2)])
    print(f"{stage.settings.dtype}, {args.layers} layers\n")
    print(markdown(["work", "dense, ms", "experts, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
