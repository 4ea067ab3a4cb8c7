"""Which systems compare.py starts, with which loads and in which order."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from stage.api import SetupError

from peers.loads import AZURE, POISSON
from peers.scoreboard import TARGETS
from peers.systems import VLLM, System


@dataclass(frozen=True)
class Turn:
    """A turn is one launch of a system. In round 0 it only fills the system's caches."""

    system: System
    round: int
    loads: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.system.name}, " + (f"round {self.round}" if self.round else "unmeasured")

    def without(self, loads: Collection[str]) -> "Turn":
        return replace(self, loads=tuple(load for load in self.loads if load not in loads))

    @property
    def has_poisson(self) -> bool:
        return any(load in POISSON for load in self.loads)


def choose(
    systems: list[System], names: Sequence[str], loads: Collection[str], targets_only: bool
) -> list[System]:
    """Return the systems whose name holds one of `names`, each with the loads that it is to run."""
    for name in names:
        if not any(name.lower() in system.name.lower() for system in systems):
            known = ", ".join(system.name for system in systems)
            raise SetupError(f"no system's name holds {name!r}; the names are: {known}")

    def runs(system: System, load: str) -> bool:
        is_needed = any(t.figure.load == load and t.needs(system) for t in TARGETS)
        return load in loads and (is_needed or not targets_only)

    return [
        replace(system, loads=tuple(load for load in system.loads if runs(system, load)))
        for system in systems
        if any(name.lower() in system.name.lower() for name in names)
    ]


def round_of(systems: list[System], number: int, skipped: Collection[str] = ()) -> list[Turn]:
    """Return a round's turns. Every other round runs backwards, so that drift favours nobody."""
    if not any(system.family == VLLM and AZURE in system.loads for system in systems):
        skipped = (*skipped, *POISSON)
    ordered = systems if number % 2 else reversed(systems)
    turns = [Turn(system, number, system.loads).without(skipped) for system in ordered]
    turns = [turn for turn in turns if turn.loads]
    return _capacity_first(turns) if any(turn.has_poisson for turn in turns) else turns


def _capacity_first(turns: list[Turn]) -> list[Turn]:
    """Put all of vLLM's closed loops before any Poisson load, since the best sets their rates.

    If both of its settings have Poisson loads, the first is launched again at the round's end.
    """
    vllm = (turn for turn in turns if turn.system.family == VLLM)
    *early, last = sorted(vllm, key=lambda turn: turn.has_poisson)
    closed = [turn.without(POISSON) for turn in early]
    again = [turn.without(done.loads) for turn, done in zip(early, closed, strict=True)]
    others = [turn for turn in turns if turn.system.family != VLLM]
    return [turn for turn in (*closed, last, *others, *again) if turn.loads]


def left_out(systems: list[System], turns: list[Turn], rounds: int) -> Iterator[str]:
    """Yield a sentence for each system that runs less than all of its loads in every round."""
    for system in systems:
        runs = [load for turn in turns if turn.system.name == system.name for load in turn.loads]
        gaps = [
            f"{load} after round {count}" if count else load
            for load in system.loads
            if (count := runs.count(load)) < rounds
        ]
        if not runs:
            yield f"{system.name} is left out."
        elif gaps:
            yield f"{system.name} leaves out {', '.join(gaps)}."
