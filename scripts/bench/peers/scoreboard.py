"""The figures of compare.py over its rounds, and how they stand against the targets."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from pdloop.bench.result import Summary

from lib.tables import markdown, spread
from peers.systems import AZURE, BOTH, LLAMA, LONG, SHORT, SPLIT, VLLM, System

RATE, GAP_P50, GAP_P99 = "Azure: requests/s", "Azure: gap p50, ms", "Azure: gap p99, ms"
SOLO_GAP, TTFT, READY = "128 in, 128 out: gap p50, ms", "2,048 in: first token, s", "ready, s"
DIGITS = {RATE: 3, GAP_P50: 1, GAP_P99: 0, SOLO_GAP: 1, TTFT: 2, READY: 1}


@dataclass(frozen=True)
class Target:
    figure: str
    system: str
    ratio: float
    is_floor: bool = False
    peers: tuple[str, ...] = (VLLM, LLAMA)


TARGETS = (
    Target(RATE, SPLIT, 1.5, is_floor=True),
    Target(GAP_P99, SPLIT, 0.5),
    Target(SOLO_GAP, SPLIT, 1.1),
    Target(TTFT, BOTH, 0.8),
    Target(READY, SPLIT, 0.2, peers=(VLLM,)),
)


class Scoreboard:
    def __init__(self, systems: list[System]) -> None:
        self.problems: list[str] = []
        self._systems = systems
        self._values: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._flawed: set[tuple[str, str]] = set()

    def add_ready(self, system: str, seconds: float) -> None:
        self._values[system, READY].append(seconds)

    def add(self, system: str, load: str, summary: Summary, turn: str) -> None:
        gap, ttft = summary.gap_ms, summary.ttft_ms
        figures = {
            AZURE: {
                RATE: summary.requests_per_s,
                GAP_P50: gap.p50 if gap else None,
                GAP_P99: gap.p99 if gap else None,
            },
            SHORT: {SOLO_GAP: gap.p50 if gap else None},
            LONG: {TTFT: ttft.p50 / 1000 if ttft else None},
        }[load]
        flaws = [f"{count} failed ({cause})" for cause, count in summary.failures.items()]
        flaws += [f"{summary.short} shorter than asked"] if summary.short else []
        if flaws:
            self.problems.append(f"{turn}, {load}: {', '.join(flaws)}")
            self._flawed.update((system, figure) for figure in figures)
        for figure, value in figures.items():
            if value:
                self._values[system, figure].append(value)

    def render(self, rounds: int) -> str:
        figures = (
            [system.name, *(self._cell(system.name, figure, rounds) for figure in DIGITS)]
            for system in self._systems
        )
        header = ["figure", "system", "median", "best peer", "median", "ratio", "target", "verdict"]
        parts = [
            markdown(["system", *DIGITS], figures),
            markdown(header, (self._judge(target, rounds) for target in TARGETS)),
            "\n".join(f"- {problem}" for problem in self.problems),
        ]
        return "\n\n".join(filter(None, parts))

    def _cell(self, system: str, figure: str, rounds: int) -> str:
        values = self._values[system, figure]
        parts = [spread(values, DIGITS[figure])] if values else []
        if 0 < len(values) < rounds:
            parts.append(f"{len(values)} of {rounds} rounds")
        if (system, figure) in self._flawed:
            parts.append("failed or short requests")
        return "; ".join(parts)

    def _judge(self, target: Target, rounds: int) -> list[str]:
        figure = target.figure
        goal = f"{'at least' if target.is_floor else 'at most'} {target.ratio}"
        medians = {
            system.name: median(values)
            for system in self._systems
            if (values := self._values[system.name, figure])
        }
        rivals = [system.name for system in self._systems if system.family in target.peers]
        measured = [name for name in rivals if name in medians]
        if target.system not in medians or not measured:
            return [figure, target.system, "", "", "", "", goal, "not measured"]
        best = (max if target.is_floor else min)(measured, key=medians.__getitem__)
        ratio = medians[target.system] / medians[best]
        is_met = ratio >= target.ratio if target.is_floor else ratio <= target.ratio
        verdict = "met" if is_met else "missed"
        involved = [target.system, *rivals]
        is_whole = all(len(self._values[name, figure]) == rounds for name in involved)
        if not is_whole or any((name, figure) in self._flawed for name in involved):
            verdict += ", but with failures"
        ours, theirs = (f"{medians[name]:,.{DIGITS[figure]}f}" for name in (target.system, best))
        return [figure, target.system, ours, best, theirs, f"{ratio:.2f}", goal, verdict]
