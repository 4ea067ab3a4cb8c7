"""Compare pdloop with vLLM and llama.cpp on two cores, in one run in which they take turns.

Run it on a quiet machine; docs/benchmarking.md tells how to install the peers:

.venv/bin/python scripts/bench/peers/compare.py --trace azure_conv_2023.csv --output DIR \\
    --vllm PYTHON --llama-server PATH --gguf FILE --gguf-q8 FILE
"""

import argparse
import sys
from pathlib import Path

from msgspec.structs import replace

from pdloop import checks
from pdloop.bench.plot import plot
from pdloop.bench.result import Result
from stage.api import SetupError

sys.path.append(str(Path(__file__).parents[1]))
from lib import SMOLLM
from peers import loads, running, schedule, systems
from peers.loads import AZURE, LOADS, POISSON, Workloads
from peers.running import Journal
from peers.schedule import Turn
from peers.scoreboard import Scoreboard
from peers.systems import LLAMA_BF16, LLAMA_Q8, System


def compare(journal: Journal, turns: list[Turn], rounds: dict[int, Workloads]) -> None:
    board, azure = journal.board, list[Result]()

    def take(turn: Turn, stem: str) -> None:
        name = turn.system.name
        with journal.serve(turn.system, turn, stem) as server:
            if turn.round:
                board.add_ready(name, turn.round, server.ready_s)
            for load in turn.loads:
                capacity = board.capacity(turn.round)
                result = loads.send(server.url, load, rounds[turn.round], name, capacity)
                result.save(journal.folder / f"{stem}-{load}.json")
                board.add(name, turn.round, load, result.summary)
                if load == AZURE:
                    azure.append(result)
                took, failed = result.summary.duration_s, result.summary.failed
                journal.say(f"{turn}: {load} took {took:.1f} s, {failed} failed")

    journal.take_all(turns, take)
    if any(result.summary.gap_ms for result in azure):
        plot(as_rounds_of_one_load(azure), journal.folder / "azure.png")


def as_rounds_of_one_load(results: list[Result]) -> list[Result]:
    """Give all stretches one description, so that the plot has one point for each system."""
    source = results[0].settings.workload
    source = replace(source, trace=f"each stretch of {source.trace}", skip=0, max_len=None)
    return [replace(each, settings=replace(each.settings, workload=source)) for each in results]


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--trace", type=Path, required=True, metavar="FILE", help="Azure's conversation trace")
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--vllm", type=Path, metavar="PYTHON", help="the python of vLLM's environment")
    add("--llama-server", type=Path, metavar="PATH", help="llama.cpp's server")
    add("--gguf", type=Path, metavar="FILE", help="the model in bfloat16, for llama.cpp")
    add("--gguf-q8", type=Path, metavar="FILE", help="the model in Q8_0, for llama.cpp")
    add("--model", default=SMOLLM, help="for pdloop and vLLM")
    add("--rounds", type=int, default=3, metavar="N", help="3 unless given; fewer is only a trial")
    add("--poisson-rounds", type=int, metavar="N", help="Poisson loads in only the first N rounds")
    add("--systems", nargs="+", default=[""], metavar="TEXT", help="only those named with a TEXT")
    add("--loads", nargs="+", default=LOADS, choices=LOADS, help="only these loads")
    add("--targets-only", action="store_true", help="run only what some target needs")
    add("--avx2", action="store_true", help="hold the systems to AVX2, as far as settings can")
    add("--caches-are-warm", action="store_true", help="skip each system's unmeasured launch")
    return parser.parse_args(argv)


def find_systems(args: argparse.Namespace) -> tuple[list[System], list[str]]:
    """Return the systems that can be started, and a note for each peer that cannot."""
    if bool(args.llama_server) != bool(args.gguf or args.gguf_q8):
        raise SetupError("--llama-server goes together with --gguf, --gguf-q8 or both")
    for path in filter(None, (args.vllm, args.llama_server, args.gguf, args.gguf_q8)):
        if not path.is_file():
            raise SetupError(f"{path} is not a file")
    found, notes = systems.pdloop(args.model), []
    if args.vllm:
        found += systems.vllm(args.vllm, args.model, "float32" if args.avx2 else "bfloat16")
    else:
        notes.append("vLLM is left out, since no --vllm was given.")
    files = (LLAMA_BF16, args.gguf, "--gguf"), (LLAMA_Q8, args.gguf_q8, "--gguf-q8")
    for family, gguf, flag in files:
        if gguf:
            found += systems.llama(args.llama_server, gguf, family)
        else:
            notes.append(f"{family} is left out, since no {flag} was given.")
    return found, notes


def plan(found: list[System], args: argparse.Namespace) -> list[Turn]:
    """Return the measured turns of all rounds."""
    chosen = schedule.choose(found, args.systems, args.loads, args.targets_only)
    poisson_rounds = args.rounds if args.poisson_rounds is None else args.poisson_rounds
    turns = []
    for number in range(1, args.rounds + 1):
        turns += schedule.round_of(chosen, number, () if number <= poisson_rounds else POISSON)
    if not turns:
        raise SetupError("these options leave nothing to run; Poisson loads need vLLM's azure load")
    return turns


def main() -> int:
    args = parse()
    checks.at_least(1, rounds=args.rounds)
    checks.at_least(0, poisson_rounds=args.poisson_rounds)
    found, missing = find_systems(args)
    turns = plan(found, args)
    missing += schedule.left_out(found, turns, args.rounds)
    if args.caches_are_warm or args.targets_only:
        missing.append("No launch went unmeasured, so a time to ready may include compilation.")
    else:
        launched = {turn.system.name: turn.system for turn in turns}.values()
        turns = [Turn(system, 0, ()) for system in launched] + turns
    numbers = range(1, args.rounds + 1)
    rounds = {number: loads.make(args.trace, number) for number in numbers}
    board = Scoreboard(found, numbers)
    compare(running.begin(board, args.output, args.model, args.avx2, missing), turns, rounds)
    return 1 if board.problems else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"compare: {error}")
