"""Compare pdloop with vLLM and llama.cpp on two cores, in one run in which they take turns.

Run it on a quiet machine; docs/benchmarking.md tells how to install the peers:

.venv/bin/python scripts/bench/peers/compare.py --trace azure_conv_2023.csv --output DIR \\
    --vllm PYTHON --llama-server PATH --gguf FILE
"""

import argparse
import os
import re
import signal
import sys
import time
from pathlib import Path

from pdloop.bench import checks, workload
from pdloop.bench.plot import plot
from pdloop.bench.result import Result
from pdloop.bench.runner import run
from stage.api import SetupError

sys.path.append(str(Path(__file__).parents[1]))
from lib import SMOLLM
from lib.launching import LaunchError, launch
from lib.serving import azure_lengths
from peers import systems
from peers.scoreboard import Scoreboard
from peers.systems import AZURE, LONG, SHORT, System

WARM_UP = "warm-up"
CLIENTS = {WARM_UP: 1, AZURE: 8, SHORT: 1, LONG: 1}

Workloads = dict[str, workload.Workload]


def make_workloads(trace: Path) -> Workloads:
    """Return a round's workloads, with new prompts that all systems get."""
    return {
        WARM_UP: workload.fixed(128, 16, 1),
        AZURE: azure_lengths(trace),
        SHORT: workload.fixed(128, 128, 2),
        LONG: workload.fixed(2048, 4, 2),
    }


class Comparison:
    def __init__(self, chosen: list[System], folder: Path) -> None:
        self.board = Scoreboard(chosen)
        self.azure: list[Result] = []
        self._folder = folder
        self._began = time.monotonic()

    def take_turn(self, system: System, number: int, workloads: Workloads) -> None:
        """Round 0 only fills the system's caches of downloads and compiled code."""
        turn = f"{system.name}, round {number}" if number else f"{system.name}, unmeasured"
        stem = re.sub(r"\W+", "-", f"{system.name} {number}").lower()
        self._say(f"{turn}: starting")
        try:
            with launch(system.command, self._folder / f"{stem}.log", system.environment) as server:
                self._say(f"{turn}: ready after {server.ready_s:.1f} s")
                if causes := self._run(server.url, system, WARM_UP, workloads).summary.failures:
                    self.board.problems.append(f"{turn}: the warm-up failed ({', '.join(causes)})")
                if not number:
                    return
                self.board.add_ready(system.name, server.ready_s)
                for load in system.loads:
                    result = self._run(server.url, system, load, workloads)
                    result.save(self._folder / f"{stem}-{load}.json")
                    self.board.add(system.name, load, result.summary, turn)
                    if load == AZURE:
                        self.azure.append(result)
                    took, failed = result.summary.duration_s, result.summary.failed
                    self._say(f"{turn}: {load} took {took:.1f} s, {failed} failed")
        except (LaunchError, SetupError) as error:
            self.board.problems.append(f"{turn}: {error}")
            self._say(f"{turn}: {error}")

    def _run(self, url: str, system: System, load: str, workloads: Workloads) -> Result:
        result = run(url, workloads[load], clients=CLIENTS[load], label=system.name)
        if result.summary.unfinished:
            raise KeyboardInterrupt
        return result

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:6.0f} s] {text}", file=sys.stderr)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--trace", type=Path, required=True, metavar="FILE", help="Azure's conversation trace")
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--vllm", type=Path, metavar="PYTHON", help="the python of vLLM's environment")
    add("--llama-server", type=Path, metavar="PATH", help="llama.cpp's server")
    add("--gguf", type=Path, metavar="FILE", help="the model in bfloat16, for llama.cpp")
    add("--model", default=SMOLLM, help="for pdloop and vLLM")
    add("--rounds", type=int, default=3, metavar="N", help="3 unless given; fewer is only a trial")
    add("--caches-are-warm", action="store_true", help="skip each system's unmeasured launch")
    return parser.parse_args()


def choose_systems(args: argparse.Namespace) -> tuple[list[System], list[str]]:
    """Return the systems to measure, and a note for each peer that is left out."""
    if bool(args.llama_server) != bool(args.gguf):
        raise SetupError("--llama-server and --gguf go together")
    for path in filter(None, (args.vllm, args.llama_server, args.gguf)):
        if not path.is_file():
            raise SetupError(f"{path} is not a file")
    chosen, notes = systems.pdloop(args.model), []
    if args.vllm:
        chosen += systems.vllm(args.vllm, args.model)
    else:
        notes.append("vLLM is left out: no --vllm was given.")
    if args.llama_server:
        chosen += systems.llama(args.llama_server, args.gguf)
    else:
        notes.append("llama.cpp is left out: no --llama-server was given.")
    return chosen, notes


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make {folder}: {error.strerror}") from None
    if any(folder.iterdir()):
        raise SetupError(f"{folder} is not empty, and figures of two runs must not be mixed")
    checks.writable(folder / "report.md")


def main() -> int:
    args = parse()
    checks.at_least(1, rounds=args.rounds)
    if not os.sched_getaffinity(0) >= systems.CORES:
        raise SetupError("the comparison needs cores 0 and 1")
    os.sched_setaffinity(0, systems.CORES)  # every server inherits it
    chosen, notes = choose_systems(args)
    rounds = [make_workloads(args.trace) for _ in range(args.rounds + 1)]
    make_folder(args.output)
    for note in notes:
        print(note, file=sys.stderr)

    # The servers have sessions of their own, so only this script's clean-up ends them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    comparison = Comparison(chosen, args.output)
    try:
        for turn in range(1 if args.caches_are_warm else 0, args.rounds + 1):
            # Every other round runs backwards, so that a drift of the machine favours nobody.
            for system in chosen if turn % 2 else reversed(chosen):
                comparison.take_turn(system, turn, rounds[turn])
    except KeyboardInterrupt:
        comparison.board.problems.append("The run was interrupted.")

    heading = " ".join([f"Medians (lowest to highest). Rounds: {args.rounds}.", *notes])
    text = f"{heading}\n\n{comparison.board.render(args.rounds)}\n"
    (args.output / "report.md").write_text(text)
    print(text, end="")
    if any(result.summary.gap_ms for result in comparison.azure):
        plot(comparison.azure, args.output / "azure.png")
    return 1 if comparison.board.problems else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"compare: {error}")
