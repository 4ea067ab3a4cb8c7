"""Measure a round of speculation against a plain token, and how often a model's drafts are right.

Run it on a quiet machine: taskset -c 0 python scripts/bench/cpu/engine/speculation.py [CHECKPOINT]

The cost comes from dummy weights, which give no real acceptance. That comes from CHECKPOINT, on the
prompts of its expected.jsonl.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from pd.host.resources import available_memory
from stage.api import Request, SamplingParams
from stage.devices.cpu import CpuDevice
from stage.engine import Engine
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage

sys.path.append(str(Path(__file__).parents[2]))
from lib import OURO_SHAPE

DRAFTS = (0, 1, 2, 4, 8)
ROUNDS = 5


def load(folder: Path, **settings: object) -> Engine:
    device = CpuDevice(available_memory())
    stage = Stage(Checkpoint(folder), StageSettings(speculate=max(DRAFTS), **settings), device)
    engine = stage.create_engine(SimpleNamespace(poll=list))
    print(f"{folder.name}: {stage.settings.dtype}, ridge at {stage.settings.ridge_rows} rows")
    return engine


def fix_drafts(engine: Engine, drafts: int) -> None:
    """Force the number of drafts, since the engine would draft fewer where that pays."""
    engine.scheduler.speculator.proposer.plan = lambda sequences, *_: [drafts] * len(sequences)


def next_outputs(engine: Engine) -> list:
    while not (outputs := engine.step()):
        pass
    return outputs


def round_costs(engine: Engine) -> dict[int, float]:
    """Return the seconds of one stream's round for each number of drafts."""
    engine.add(Request("r", tuple(range(32)), SamplingParams(400, temperature=0)))
    times = {drafts: [] for drafts in DRAFTS}
    for drafts in DRAFTS * ROUNDS:
        fix_drafts(engine, drafts)
        began = time.perf_counter()
        next_outputs(engine)
        times[drafts].append(time.perf_counter() - began)
    return {drafts: median(seconds) for drafts, seconds in times.items()}


def acceptance(engine: Engine, prompts: list[list[int]], drafts: int) -> float:
    """Return the share of drafts that are kept, over 128 greedy tokens after each prompt."""
    fix_drafts(engine, drafts)
    speculation = engine.scheduler.speculator
    speculation.drafted = speculation.accepted = 0
    for number, prompt in enumerate(prompts):
        engine.add(Request(str(number), tuple(prompt), SamplingParams(128, temperature=0)))
    while engine.requests:
        engine.step()
    return speculation.accepted / speculation.drafted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", type=Path)
    checkpoint = parser.parse_args().checkpoint

    costs = round_costs(load(OURO_SHAPE, load_format="dummy", kv_tokens=512))
    print(f"a plain token: {costs[0] * 1e3:.0f} ms")
    if checkpoint:
        lines = (checkpoint / "expected.jsonl").read_text().splitlines()
        prompts, trained = [json.loads(line)["prompt"] for line in lines], load(checkpoint)
    for drafts in DRAFTS[1:]:
        cost = costs[drafts] / costs[0]
        report = f"{drafts} drafts: a round costs {cost:.2f} tokens"
        if checkpoint:
            kept = acceptance(trained, prompts, drafts)
            report += f"; {kept:.0%} kept; estimated speed-up {(1 + kept * drafts) / cost:.2f}"
        print(report)


if __name__ == "__main__":
    main()
