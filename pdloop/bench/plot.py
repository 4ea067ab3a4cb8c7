"""Throughput against the p99 token gap, for several results together."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from pdloop import checks
from pdloop.bench.report import describe
from pdloop.bench.result import Result
from stage.api import SetupError

_OFFSETS = [(dx, dy) for dy in (9, -11, 22, -24, 35, -37) for dx in (7, -7)]  # in points


@dataclass(frozen=True)
class Point:
    """A point stands for the rounds of one system under one load."""

    label: str
    gaps_ms: list[float]
    rates: list[float]


def plot(results: Sequence[Result], path: Path) -> None:
    checks.image(path)
    with rc_context({"text.parse_math": False}):  # a label may hold dollar signs
        draw(results).savefig(path, dpi=150)


def points(results: Sequence[Result]) -> list[Point]:
    """Group results by label and load, since runs under different loads are not rounds."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.label, describe(result.settings)), []).append(result)
    found = []
    for (label, load), rounds in groups.items():
        summaries = [result.summary for result in rounds]
        troubles = {
            "failed": sum(summary.failed for summary in summaries),
            "short": sum(summary.short for summary in summaries),
            "unfinished": sum(summary.unfinished for summary in summaries),
        }
        notes = [f"{count} {trouble}" for trouble, count in troubles.items() if count]
        if sum(other == label for other, _ in groups) > 1:
            notes.insert(0, load)
        measured = [(s.gap_ms.p99, s.requests_per_s) for s in summaries if s.gap_ms]
        text = f"{label} ({'; '.join(notes)})" if notes else label
        found.append(Point(text, [gap for gap, _ in measured], [rate for _, rate in measured]))
    return found


def draw(results: Sequence[Result]) -> Figure:
    everything = points(results)
    if not (shown := [point for point in everything if point.rates]):
        raise SetupError("nothing to plot: no result has a completed request of two tokens or more")
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.add_subplot()
    for point in shown:
        x, y = median(point.gaps_ms), median(point.rates)
        x_range = [[x - min(point.gaps_ms)], [max(point.gaps_ms) - x]]
        y_range = [[y - min(point.rates)], [max(point.rates) - y]]
        axes.errorbar(x, y, xerr=x_range, yerr=y_range, fmt="o", capsize=3, linewidth=1)
    _scale(axes, shown)
    loads = {describe(result.settings) for result in results}
    title = loads.pop() if len(loads) == 1 else "The loads differ between these results"
    axes.set_title(textwrap.fill(title, 100), fontsize=10)
    notes = [f"No token gaps to plot: {point.label}." for point in everything if not point.rates]
    if any(len(point.rates) > 1 for point in shown):
        notes.insert(0, "Points are medians of rounds; bars run from the lowest to the highest.")
    if notes:
        figure.supxlabel(textwrap.fill(" ".join(notes), 130), fontsize=8, color="dimgray")
    figure.draw_without_rendering()  # settles the layout, against which labels are placed
    _label(axes, shown)
    return figure


def _scale(axes: Axes, shown: list[Point]) -> None:
    gaps = [max(gap, 1e-3) for point in shown for gap in point.gaps_ms]
    axes.set_xscale("log")
    axes.set_xlim(min(gaps) / 2, max(gaps) * 2)
    axes.set_ylim(0, max(max(point.rates) for point in shown) * 1.15)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("p99 token gap, ms (lower is better)")
    axes.set_ylabel("requests/s (higher is better)")
    axes.grid(alpha=0.25)


def _label(axes: Axes, shown: list[Point]) -> None:
    """Put each label at the nearest spot that is inside the axes and covers nothing."""
    spots = [(median(point.gaps_ms), median(point.rates)) for point in shown]
    taken = [Bbox([xy, xy]).padded(5) for xy in axes.transData.transform(spots)]
    for point, (x, y) in zip(shown, spots, strict=True):
        across = [(min(point.gaps_ms), y), (max(point.gaps_ms), y)]
        upright = [(x, min(point.rates)), (x, max(point.rates))]
        taken += [Bbox(axes.transData.transform(bar)).padded(1) for bar in (across, upright)]
    frame = axes.get_window_extent()
    for number, (point, spot) in enumerate(zip(shown, spots, strict=True)):
        text = axes.annotate(
            textwrap.fill(point.label, 50),
            spot,
            (0, 0),
            textcoords="offset points",
            color=f"C{number}",
            fontsize=9,
            va="center",
            in_layout=False,
        )
        for dx, dy in [*_OFFSETS, _OFFSETS[0]]:
            text.set(position=(dx, dy), ha="left" if dx > 0 else "right")
            box = text.get_window_extent()
            if (
                frame.contains(*box.p0)
                and frame.contains(*box.p1)
                and not box.count_overlaps(taken)
            ):
                break
        taken.append(box)
