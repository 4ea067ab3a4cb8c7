"""Writing figures as Markdown."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median


def spread(values: Sequence[float], digits: int = 1) -> str:
    """Return the values as "median (low to high)"."""
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (median, min, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(cells) + " |" for cells in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def report(name: str, value: str) -> None:
    """Add a row to the table with which scripts/check_gpu.sh ends, if that is what runs this."""
    with Path(os.environ.get("CHECK_GPU_FIGURES", os.devnull)).open(
        "a", encoding="utf-8"
    ) as figures:
        print(f"| {name} | {value} |", file=figures)
