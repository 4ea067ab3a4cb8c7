"""Compare pdloop with transformers on Qwen3.5-0.8B's shape, with random weights and all cores.

Run it on a quiet machine with 8 GiB free: .venv/bin/python scripts/bench/cpu/engine/hybrid.py
"""

import argparse
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

from stage.api import Request, SamplingParams
from stage.devices.cpu import CpuDevice
from stage.engine import Engine
from stage.kernels.cpu import recurrent
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMALL_HYBRID_SHAPE
from lib.tables import markdown, spread

STEPS, SHORT, TIMES = 8, 512, 10
CORES = len(os.sched_getaffinity(0))


def ours(engine: Engine, prompt: list[int], steps: int = STEPS) -> tuple[float, float]:
    """Return the seconds to the first token, and those of each further one."""
    torch.set_num_threads(1)
    engine.add(Request("a", tuple(prompt), SamplingParams(1 + steps, temperature=0)))
    began, times = time.perf_counter(), []
    while engine.requests:
        times += (time.perf_counter() for _ in engine.step())
    return times[0] - began, (times[-1] - times[0]) / max(1, steps)


@torch.inference_mode()
def theirs(model: torch.nn.Module, prompt: list[int]) -> tuple[float, float]:
    torch.set_num_threads(CORES)
    began, times, cache, tokens = time.perf_counter(), [], None, torch.tensor([prompt])
    for _ in range(1 + STEPS):
        output = model(tokens, cache=cache, logits_to_keep=1)
        cache, tokens = output.cache, output.logits.argmax(dim=2)
        times.append(time.perf_counter())
    return times[0] - began, (times[-1] - times[0]) / STEPS


def start(**settings: object) -> Engine:
    chosen = StageSettings(dtype="float32", load_format="dummy", kv_tokens=8192, **settings)
    torch.set_num_threads(CORES)
    stage = Stage(Checkpoint(SMALL_HYBRID_SHAPE), chosen, CpuDevice(2**35))
    return stage.create_engine(SimpleNamespace(poll=list))


def draw(length: int) -> list[int]:
    return random.choices(range(1000), k=length)


def in_recurrent_layers(engine: Engine, length: int) -> float:
    """Return the seconds that a prompt spends in the recurrent kernel."""
    seconds, kernel = [], recurrent.recur

    def timed(*arguments: object) -> torch.Tensor:
        began, out = time.perf_counter(), kernel(*arguments)
        seconds.append(time.perf_counter() - began)
        return out

    with mock.patch.object(recurrent, "recur", timed):
        ours(engine, draw(length), steps=0)
    return sum(seconds)


def compare(systems: dict[str, Callable], length: int, rounds: int) -> str:
    """Time the systems in turn. The first is the peer, and the first round only warms up."""
    runs = [[run(draw(length if n else 64)) for run in systems.values()] for n in range(1 + rounds)]
    rows = []
    for index, name in enumerate(systems):
        rows.append([name])
        for figure, unit in enumerate((1, 1e3)):
            times = [each[index][figure] * unit for each in runs[1:]]
            ratios = [each[0][figure] / each[index][figure] for each in runs[1:]]
            rows[-1] += spread(times, 2 - figure), spread(ratios, 2)
    return markdown(["", f"prompt of {length}, s", "as fast", "step, ms", "as fast"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--dtype", default="float32", help="of transformers")
    args = parser.parse_args()
    config = transformers.AutoConfig.from_pretrained(SMALL_HYBRID_SHAPE)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=args.dtype).eval()
    plain, rounded = start(), start(quantization="int8")
    systems = {
        f"transformers, {args.dtype}": lambda prompt: theirs(model, prompt),
        "pdloop": lambda prompt: ours(plain, prompt),
        "pdloop, int8": lambda prompt: ours(rounded, prompt),
    }
    print(compare(systems, args.prompt, args.rounds), end="\n\n")
    # A graph would replay the kernel without the timer around it.
    with mock.patch("stage.kernels.cpu.GraphedLoop", lambda loop: loop):
        engine = start(hf_overrides={"num_hidden_layers": 4, "vocab_size": 1024})
    pairs = [
        [in_recurrent_layers(engine, SHORT * n) for n in (1, TIMES)] for _ in range(args.rounds)
    ]
    ratios = [long / short for short, long in pairs]
    per_token = spread([1e6 * long / (3 * SHORT * TIMES) for _, long in pairs])
    print(
        f"A prompt {TIMES} times as long costs the recurrent layers {spread(ratios)} times as much:"
    )
    print(f"{per_token} µs for each token and layer.")


if __name__ == "__main__":
    main()
