"""Measure what adapters cost a stream, and the time and the memory of an update of the weights.

Run it on a quiet machine, with PEFT: .venv/bin/python scripts/bench/cpu/cluster/changes.py
With --before CHECKOUT, it also times a checkout that has no adapters.
"""

import argparse
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, post, serve, token_times
from lib.tables import markdown, spread

STREAMS, PROMPT, OUTPUTS = 8, 128, 128


def save_adapters(model: str, root: Path) -> list[str]:
    """Save an adapter of rank 16 on every projection for each stream, in PEFT's float32."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    for number in range(STREAMS):
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.data.normal_(0, 0.01)
        adapted.save_pretrained(root / str(number))
    return [f"{number}={root / str(number)}" for number in range(STREAMS)]


def throughput(server: Server, has_adapters: bool) -> float:
    def stream(number: int) -> None:
        model = str(number) if has_adapters else None
        token_times(server, random.choices(range(9, 9999), k=PROMPT), OUTPUTS, model=model)

    began = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(stream, range(STREAMS)))
    return STREAMS * OUTPUTS / (time.perf_counter() - began)


def measure_adapters(model: str, rounds: int, before: Path | None) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as root, ExitStack() as servers:
        named = save_adapters(model, Path(root))
        plain = servers.enter_context(serve(model))
        adapted = servers.enter_context(serve(model, "--lora-modules", *named))
        cases = {"off": (plain, False), "on, but unused": (adapted, False)}
        cases["eight adapters"] = adapted, True
        if before:
            cases["before"] = servers.enter_context(serve(model, checkout=before)), False
        runs = np.array([[throughput(*case) for case in cases.values()] for _ in range(rounds + 1)])
    return [
        [f"tokens a second, {name}", spread(own), spread(own / runs[1:, 0], 2)]
        for name, own in zip(cases, runs[1:].T, strict=True)
    ]


def memory(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def update(server: Server, folder: Path) -> tuple[float, int]:
    """Return the seconds, and the most by which a worker's peak exceeds its memory before."""
    pids = [worker["pid"] for worker in server.workers]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # which resets the peak
    before, began = [memory(pid, "VmRSS") for pid in pids], time.perf_counter()
    post(server, "/update_weights_from_disk", model_path=str(folder))
    seconds = time.perf_counter() - began
    return seconds, max(memory(pid, "VmHWM") - own for pid, own in zip(pids, before, strict=True))


def measure_updates(model: str, rounds: int) -> list[list[str]]:
    rows, changed = [], transformers.AutoModelForCausalLM.from_pretrained(model)
    with tempfile.TemporaryDirectory() as root:
        for version in (folders := [Path(root, name) for name in "ab"]):
            for weight in changed.parameters():
                weight.data *= 1.01
            changed.save_pretrained(version)
        for label, options, each in ("as stored", (), 2), ("int8", ("--quantization", "int8"), 1):
            runs = []
            for _ in range(rounds):
                with serve(model, *options) as server:
                    token_times(server, [1] * PROMPT, 4)
                    runs += ((server.ready_s, *update(server, folder)) for folder in folders)
            starts, seconds, rises = np.array(runs).T
            rows.append([f"update, {label}, s", spread(seconds, 2), spread(seconds / starts, 2)])
            weights = each * changed.num_parameters()
            rows.append(["its peak, MB", spread(rises / 1e6), spread(rises / weights, 2)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["adapters", "updates"])
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--before", type=Path)
    args, rows = parser.parse_args(), []
    torch.manual_seed(0)
    if "adapters" in args.parts:
        rows += measure_adapters(args.model, args.rounds, args.before)
    if "updates" in args.parts:
        rows += measure_updates(args.model, args.rounds)
    print(markdown(["figure", "result", "over the base's, a start's or the weights'"], rows))


if __name__ == "__main__":
    main()
