"""A sweep's table, advice and plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pdloop.sweep.result import SweepResult, SweepRow

_HEADINGS = "perplexity", "loss", "agreement", "mean depth", "tokens/s", "spread", "speed-up"


def report(result: SweepResult) -> str:
    lines = [_title(result), "", _line("setting", *_HEADINGS)]
    for row in result.rows:
        quality = f"{row.perplexity:.5g}", f"{row.loss:+.2%}", f"{row.agreement:.1%}"
        speed = f"{row.tokens_per_s:,.1f}", f"{row.spread:.0%}", f"{_speed_up(result, row):.2f}"
        lines.append(_line(row.label, *quality, f"{row.mean_depth:.2f}", *speed))
    return "\n".join([*lines, "", _advice(result)])


def flags(result: SweepResult, row: SweepRow) -> str:
    """Return the flags that make a setting the server's default."""
    settings = {"max_loops": row.max_loops, "exit_threshold": f"{row.exit_threshold:g}"}
    if row.exit_threshold < 1:
        settings["exit_mode"] = result.exit_mode
    return " ".join(f"--set stage.{name}={value}" for name, value in settings.items())


def plot(result: SweepResult, path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes, (full, *rest) = figure.add_subplot(), result.rows
    for name, is_gated in {"max_loops": False, "exit_threshold": True}.items():
        if rows := [row for row in rest if (row.exit_threshold < 1) == is_gated]:
            speeds, perplexities = zip(*map(_point, [full, *rows]), strict=True)
            (line,) = axes.plot(speeds, perplexities, "o-", linewidth=1, label=name)
            style: dict[str, Any] = {"textcoords": "offset points", "color": line.get_color()}
            for row in rows:
                low, high = min(row.rounds), max(row.rounds)
                axes.hlines(row.perplexity, xmin=low, xmax=high, color=line.get_color(), alpha=0.3)
                offset = (6, -12) if is_gated else (-12, 6)
                axes.annotate(f"{getattr(row, name):g}", _point(row), offset, **style)
    limit = f"a loss of {_percent(result.max_loss)}"
    axes.axhline(full.perplexity * (1 + result.max_loss), color="gray", linestyle="--", label=limit)
    axes.plot(*_point(full), "ko", label="full depth")
    axes.plot(*_point(result.best), "ko", markersize=14, fillstyle="none", label="the choice")
    axes.set(
        xlabel="tokens/s: median and range (higher is better)",
        ylabel="perplexity (lower is better)",
    )
    axes.set_yscale("log" if max(row.loss for row in result.rows) > 9 else "linear")
    axes.grid(alpha=0.25)
    axes.legend()
    axes.set_title(_title(result), fontsize=10, wrap=True, parse_math=False)
    figure.savefig(path, dpi=150)


def _advice(result: SweepResult) -> str:
    best, within = result.best, f"within a loss of {_percent(result.max_loss)}"
    if best is result.rows[0]:
        return f"No setting {within} is faster than the full depth."
    gain = f"{_speed_up(result, best):.2f} times as fast as the full depth"
    advice = f"The fastest setting {within} is {gain}. Serve it with:\n  {flags(result, best)}"
    if _speed_up(result, best) - 1 < max(best.spread, result.rows[0].spread):
        advice += "\nThat gain is within the spread; raise --output-len to be sure of it."
    return advice


def _title(result: SweepResult) -> str:
    streams = f"{result.streams} stream{'s' * (result.streams > 1)}"
    return f"{result.model} on {result.scored_tokens:,} tokens of {result.text}, with {streams}"


def _line(first: str, *cells: str) -> str:
    return f"{first:<20}" + "".join(f" {cell:>10}" for cell in cells)


def _point(row: SweepRow) -> tuple[float, float]:
    return row.tokens_per_s, row.perplexity


def _speed_up(result: SweepResult, row: SweepRow) -> float:
    return row.tokens_per_s / result.rows[0].tokens_per_s


def _percent(share: float) -> str:
    return f"{share * 100:g}%"
