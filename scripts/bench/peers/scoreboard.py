"""The figures of a comparison over its rounds, and how they stand against the targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from pdloop.bench.result import RunSummary

from lib.tables import markdown, spread
from peers.loads import AZURE, LONG, POISSON, SHORT, first_row
from peers.systems import LLAMA_BF16, LLAMA_Q8, SPLIT, SPLIT_INT8, VLLM, System

ROUNDS = 3  # on which a target must be met


@dataclass(frozen=True)
class Figure:
    name: str
    digits: int
    load: str | None = None
    read: Callable[[RunSummary], float | None] = lambda _: None


def gap(title: str, load: str, rank: str) -> Figure:
    name = f"{title}: gap {rank}, ms"
    return Figure(name, 1, load, lambda s: s.gap_ms and getattr(s.gap_ms, rank))


def _first_token(title: str, load: str, rank: str) -> Figure:
    name = f"{title}: first token {rank}, s"
    return Figure(name, 2, load, lambda s: s.ttft_ms and getattr(s.ttft_ms, rank) / 1000)


RANKS = ("p50", "p99")
RATE = Figure("Azure: requests/s", 3, AZURE, lambda summary: summary.requests_per_s)
GAP_P50, GAP_P99 = (gap("Azure", AZURE, rank) for rank in RANKS)
SOLO_GAP = gap("128 in, 128 out", SHORT, "p50")
SOLO_FIRST_TOKEN = _first_token("2,048 in", LONG, "p50")
READY = Figure("ready, s", 1)
POISSON_FIRST_TOKENS = [
    _first_token(f"Poisson at {share:.0%}", load, rank)
    for load, share in POISSON.items()
    for rank in RANKS
]
TABLES = (
    [RATE, GAP_P50, GAP_P99, *(_first_token("Azure", AZURE, rank) for rank in RANKS)],
    [SOLO_GAP, SOLO_FIRST_TOKEN, READY],
    POISSON_FIRST_TOKENS,
)


@dataclass(frozen=True)
class Target:
    figure: Figure
    system: str
    peer: str | None  # a family, whose best setting counts; with none, the figure is a ratio itself
    ratio: float
    is_floor: bool = False

    def needs(self, system: System) -> bool:
        is_rival = system.family == self.peer and self.figure.load not in system.outdone_at
        return is_rival or system.name == self.system

    def is_met_by(self, ratio: float) -> bool:
        return ratio >= self.ratio if self.is_floor else ratio <= self.ratio


TARGETS = (
    Target(RATE, SPLIT, VLLM, 2, is_floor=True),
    Target(GAP_P99, SPLIT, VLLM, 0.33),
    Target(SOLO_GAP, SPLIT, LLAMA_BF16, 0.9),
    Target(SOLO_FIRST_TOKEN, SPLIT, VLLM, 0.8),
    *(Target(figure, SPLIT, VLLM, 1) for figure in POISSON_FIRST_TOKENS),
    Target(RATE, SPLIT_INT8, VLLM, 3, is_floor=True),
    Target(GAP_P99, SPLIT_INT8, VLLM, 0.25),
    Target(SOLO_GAP, SPLIT_INT8, LLAMA_Q8, 0.7),
    Target(SOLO_FIRST_TOKEN, SPLIT_INT8, VLLM, 0.6),
    *(Target(figure, SPLIT_INT8, VLLM, 1) for figure in POISSON_FIRST_TOKENS),
)


@dataclass(frozen=True)
class Sheet:
    """A sheet says what a comparison reports, and what its rounds are called."""

    targets: Sequence[Target]
    tables: Sequence[Sequence[Figure]]
    heading: Callable[[int], str]  # of a round's column
    one: str  # what each round has of its own
    many: str


SHEET = Sheet(
    TARGETS, TABLES, lambda n: f"from row {first_row(n):,}", "stretch of the trace", "stretches"
)


class Scoreboard:
    def __init__(self, systems: list[System], rounds: Sequence[int], sheet: Sheet = SHEET) -> None:
        self.problems: list[str] = []
        self._systems = systems
        self._rounds = rounds
        self._sheet = sheet
        self._values: dict[tuple[str, Figure, int], float] = {}  # by system, figure and round
        self._flawed: set[tuple[str, str]] = set()  # systems and loads

    def add_ready(self, system: str, number: int, seconds: float) -> None:
        self._values.setdefault((system, READY, number), seconds)

    def add(self, system: str, number: int, load: str, summary: RunSummary) -> None:
        flaws = [f"{count} failed ({cause})" for cause, count in summary.failures.items()]
        flaws += [f"{summary.short} shorter than asked"] if summary.short else []
        if flaws:
            self.problems.append(f"{system}, round {number}, {load}: {', '.join(flaws)}")
            self._flawed.add((system, load))
        for figure in chain(*self._sheet.tables):
            if figure.load == load and (value := figure.read(summary)):
                self._values[system, figure, number] = value

    def capacity(self, number: int) -> float:
        """Return vLLM's best requests a second in a round's closed loop, or 0 if it has none."""
        return max(self._of_family(VLLM, RATE, number).values(), default=0)

    def render(self) -> str:
        sheet = self._sheet
        header = ["figure", "system", "target", *map(sheet.heading, self._rounds), "verdict"]
        parts = [
            f"Each round has its own {sheet.one}. A ratio is followed by the system's "
            "figure, and by that of the best peer setting in the same round.",
            markdown(header, map(self._judge, sheet.targets)),
            "The figures below are medians of the rounds (lowest to highest).",
            *map(self._table, sheet.tables),
            "\n".join(f"- {problem}" for problem in self.problems),
        ]
        return "\n\n".join(filter(None, parts))

    def _of_family(self, family: str | None, figure: Figure, number: int) -> dict[str, float]:
        keys = ((each.name, figure, number) for each in self._systems if each.family == family)
        return {key[0]: self._values[key] for key in keys if key in self._values}

    def _table(self, figures: Sequence[Figure]) -> str:
        rows = (
            [s.name, *(self._cell(s.name, figure) for figure in figures)] for s in self._systems
        )
        filled = [row for row in rows if any(row[1:])]
        return markdown(["system", *(figure.name for figure in figures)], filled) if filled else ""

    def _cell(self, system: str, figure: Figure) -> str:
        values = [value for n in self._rounds if (value := self._values.get((system, figure, n)))]
        parts = [spread(values, figure.digits)] if values else []
        if 0 < len(values) < len(self._rounds):
            parts.append(f"{len(values)} of {len(self._rounds)} rounds")
        if (system, figure.load) in self._flawed:
            parts.append("failed or short requests")
        return "; ".join(parts)

    def _judge(self, target: Target) -> list[str]:
        figure, cells, ratios = target.figure, [], {}
        for number in self._rounds:
            ours = self._values.get((target.system, figure, number))
            if ours and not target.peer:
                ratios[number] = ours
                cells.append(f"{ours:.{figure.digits}f}")
                continue
            rivals = self._of_family(target.peer, figure, number)
            if not (ours and rivals):
                cells.append("")
                continue
            best = (max if target.is_floor else min)(rivals, key=rivals.__getitem__)
            ratios[number] = ours / rivals[best]
            shown = (f"{value:,.{figure.digits}f}" for value in (ours, rivals[best]))
            cells.append(f"{ratios[number]:.2f} ({' / '.join(shown)}, {best})")
        goal = f"{'at least' if target.is_floor else 'at most'} {target.ratio}"
        return [figure.name, target.system, goal, *cells, self._verdict(target, ratios)]

    def _verdict(self, target: Target, ratios: dict[int, float]) -> str:
        if not ratios:
            return "not measured"
        wanted = max(ROUNDS, len(self._rounds))
        if not all(map(target.is_met_by, ratios.values())):
            verdict = "missed"
        elif len(ratios) < wanted:
            verdict = f"holds on the {len(ratios)} of {wanted} {self._sheet.many} measured"
        else:
            verdict = "met"
        figure, needed = target.figure, [s.name for s in self._systems if target.needs(s)]
        if any((name, figure, number) not in self._values for name in needed for number in ratios):
            verdict += ", but a peer setting is missing"
        if any((name, figure.load) in self._flawed for name in needed):
            verdict += ", but with failures"
        return verdict
