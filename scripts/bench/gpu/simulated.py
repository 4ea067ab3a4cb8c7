"""Measure how long a SIMULATED H100 waits for this host in steady decoding. It needs no GPU.

On a quiet machine: .venv/bin/python scripts/bench/gpu/simulated.py [--json] [--experts] [--ranks]
With --adapters, the streams share eight adapters.
With --tiers, it measures beside the real threads that copy pages to host memory and a real disk.
"""

import argparse
import gc
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count, islice, product
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import safetensors.torch
import torch

from stage.api import SamplingParams
from stage.engine import Engine
from stage.loading.adapter_files import AdapterFiles
from stage.startup.stage import Stage

sys.path.append(str(Path(__file__).parents[1]))
from lib import (
    DEEPSEEK_SHAPE,
    EXPERTS_SHAPE,
    GPT_OSS_SHAPE,
    HYBRID_SHAPE,
    LLAMA_70B_SHAPE,
    LLAMA_SHAPE,
    OURO_SHAPE,
)
from lib.copying import COPIES, Figures, beside_copies
from lib.decoding import decode, steady
from lib.tables import markdown, spread
from lib.timed_cuda import Card, TimedCuda, simulated_stage

MODELS = {"Ouro-1.4B": (OURO_SHAPE, (1, 64)), "Llama-8B": (LLAMA_SHAPE, (1, 256))}
WITH_EXPERTS = {
    "Qwen3-30B-A3B": (EXPERTS_SHAPE, (1, 256)),
    "gpt-oss-120b": (GPT_OSS_SHAPE, (1, 256)),
    "DeepSeek V3, 16 ranks": (DEEPSEEK_SHAPE, (1, 256), 16),
    "Qwen3.5-35B-A3B, 2 ranks": (HYBRID_SHAPE, (1, 256), 2),
}
WITH_RANKS = {f"Llama-70B, {n} ranks": (LLAMA_70B_SHAPE, (1, 256), n) for n in (4, 8)}
CONTEXT, ROUNDS, TOKENS = 256, 3, 16
TIERS = {"kv_offloading_size": 32, "kv_disk_size": 4, "always_load": True}


def one_round(cuda: TimedCuda, engine: Engine) -> tuple[float, float, float]:
    """Return the host's and the device's milliseconds for a token, and the device's idle share."""
    began, waited_s, busy_s, free_at = cuda.now(), cuda.waited_s, cuda.busy_s, cuda.free_at
    decode(engine, TOKENS)
    host_s, busy_s = cuda.now() - began - (cuda.waited_s - waited_s), cuda.busy_s - busy_s
    idle = max(0, 1 - busy_s / (cuda.free_at - free_at))
    return host_s / TOKENS * 1e3, busy_s / TOKENS * 1e3, idle


def add_adapters(stage: Stage) -> list[int]:
    """Every projection is charged as if it had a delta, so one that is stored will do."""
    name, hidden = "model.layers.0.self_attn.o_proj", stage.model.config.hidden_size
    config = json.dumps({"r": 16, "target_modules": [name]}).encode()
    shapes = {f"{name}.lora_A.weight": (16, hidden), f"{name}.lora_B.weight": (hidden, 16)}
    weights = safetensors.torch.save({key: torch.ones(shape) for key, shape in shapes.items()})
    for number in (numbers := list(range(1, 9))):
        stage.weights.change(AdapterFiles(number, config, weights)).result()
    return numbers


def measure(
    card: Card,
    model: str,
    folder: Path,
    counts: tuple[int, ...],
    degree: int = 1,
    has_adapters: bool = False,
) -> Iterator[dict]:
    settings = {"degree": degree, "max_model_len": 1024, "enable_lora": has_adapters}
    with simulated_stage(folder, cuda := TimedCuda(card), **settings) as stage:
        adapters = add_adapters(stage) if has_adapters else [0]
        engine = stage.create_engine(SimpleNamespace(poll=list))
        gc.freeze()  # as a worker does
        for streams, penalties in product(counts, (False, True)):
            params = SamplingParams(512, top_p=0.9, repetition_penalty=1.1 if penalties else 1)
            rounds = []
            for _ in range(ROUNDS):
                with steady(engine, streams, CONTEXT - TOKENS, params, adapters=adapters):
                    rounds.append(one_round(cuda, engine))
            names = "host_ms", "device_ms", "device_idle"
            figures = (round(median(each), 4) for each in zip(*rounds, strict=True))
            case = {"model": model, "streams": streams, "penalties": penalties}
            yield case | dict(zip(names, figures, strict=True))


def measure_tiers(card: Card, model: str, folder: Path, counts: tuple[int, ...]) -> Iterator[dict]:
    """Each figure has a value for each round, since the real threads make rounds differ."""
    cuda, seeds = TimedCuda(card), count()
    with (
        tempfile.TemporaryDirectory() as disk,
        simulated_stage(folder, cuda, max_model_len=1024, kv_disk_path=disk, **TIERS) as stage,
    ):
        engine = stage.create_engine(SimpleNamespace(poll=list))
        gc.freeze()
        for wanted, copies in product(counts, COPIES):
            streams = min(wanted, stage.settings.max_num_seqs - 1)  # a load needs a slot too
            rounds = [
                beside_copies(cuda, engine, streams, CONTEXT, copies, seed)
                for seed in islice(seeds, ROUNDS)
            ]
            figures = dict(zip(Figures._fields, zip(*rounds, strict=True), strict=True))
            yield {"model": model, "streams": streams, "copies": copies} | figures


def tiers_table(rows: list[dict]) -> str:
    header = ["model", "streams", "copies", "device idle, %"]
    header += [f"{way} {tier}, GB/s" for way, tier in product(("to", "from"), ("host", "disk"))]
    cells = [
        [model, str(streams), copies, spread([100 * each for each in idle])]
        + [f"{median(rate):.2f}" for rate in rates]
        for model, streams, copies, idle, *rates in map(dict.values, rows)
    ]
    return markdown(header, cells)


def table(rows: list[dict]) -> str:
    header = ["model", "streams", "penalty", "host, ms a token", "device, ms", "device idle"]
    cells = [
        [model, str(streams), ("no", "yes")[penalty], f"{host:.2f}", f"{busy:.2f}", f"{idle:.1%}"]
        for model, streams, penalty, host, busy, idle in map(dict.values, rows)
    ]
    return markdown(header, cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument("--experts", action="store_true", help="add mixtures of experts")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--ranks", action="store_true", help="add groups of several cards")
    either.add_argument("--tiers", action="store_true", help="store and load pages meanwhile")
    either.add_argument("--adapters", action="store_true", help="give the streams adapters")
    args, card = parser.parse_args(), Card()
    models = MODELS | (WITH_EXPERTS if args.experts else {}) | (WITH_RANKS if args.ranks else {})
    plain = partial(measure, has_adapters=args.adapters)
    rows_of, table_of = (measure_tiers, tiers_table) if args.tiers else (plain, table)
    rows = [row for model, how in models.items() for row in rows_of(card, model, *how)]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    print(
        f"SIMULATED {card.name}: {card.bytes_per_s / 1e12:g} TB/s, {card.flops / 1e12:g} TFLOP/s, "
        f"{card.kernel_s * 1e6:g} µs between kernels; about {CONTEXT} tokens of context\n"
    )
    print(table_of(rows))


if __name__ == "__main__":
    main()
