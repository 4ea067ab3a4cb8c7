"""A column of timestamps in any spelling. Only the intervals between them matter."""

import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime

from dateutil import parser

from pdloop.bench.traces.rows import Cell, LineError

_NUMBER = re.compile(r"\d+([.,]\d+)?")
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d{1,2})([./-]) ?(\d{1,2})\2 ?\d{2,4}")
_CLOCK = re.compile(r"\d:\d\d|\dT\d{4}")
_SECONDS = re.compile(r"\d:\d\d:\d\d|\dT\d{6}")
_CLOCK_ONLY = re.compile(r"[\d:]+:\d\d([.,]\d+)?( ?[AP]M)?", re.IGNORECASE)
_ADVICE = "write it like 2023-11-16 18:15:46.68"
# The ranges that the years 2000 to 2100 take in each unit, and the unit in seconds.
_UNITS = ((36_526, 73_051, 86_400.0), (9.4e8, 4.2e9, 1.0), (9.4e11, 4.2e12, 1e-3))


def seconds(column: list[Cell]) -> list[float]:
    """Return each cell's time in seconds after the first cell's."""
    if _NUMBER.fullmatch(column[0].text):
        values = [_number(cell) for cell in column]
        return [value - values[0] for value in values]
    first, *others = (_intervals(column, day_first) for day_first in _day_orders(column))
    for other in others:
        for cell, one, another in zip(column, first, other, strict=True):
            if one != another:
                raise _error(cell, "may have its day or its month first")
    return first


def _number(cell: Cell) -> float:
    """Convert a spreadsheet's day number, or Unix time in seconds or milliseconds, to seconds."""
    if _NUMBER.fullmatch(cell.text):
        value = float(cell.text.replace(",", "."))
        for low, high, unit in _UNITS:
            if low <= value < high:
                return value * unit
    raise _error(cell, "is neither a spreadsheet's day number nor Unix time")


def _day_orders(column: list[Cell]) -> list[bool]:
    """Return the values of `day_first` that the whole column allows."""
    dates = [(cell, match) for cell in column if (match := _YEAR_LAST.search(cell.text))]
    orders = [False, True] if dates else [False]
    for cell, match in dates:
        left, right = int(match[1]), int(match[3])
        orders = [day_first for day_first in orders if (right if day_first else left) <= 12]
        if not orders:
            raise _error(cell, "has no month where the lines above have it")
    return orders


def _intervals(column: list[Cell], day_first: bool) -> list[float]:
    with warnings.catch_warnings(action="ignore"):  # an unknown zone shifts all cells alike
        moments = [_moment(cell, day_first) for cell in column]
    moments = [moment if moment.tzinfo else moment.replace(tzinfo=UTC) for moment in moments]
    return [(moment - moments[0]).total_seconds() for moment in moments]


def _moment(cell: Cell, day_first: bool) -> datetime:
    if _CLOCK_ONLY.fullmatch(cell.text):
        raise _error(cell, "has lost its date")
    if not _CLOCK.search(cell.text):
        raise _error(cell, "has no time of day")
    if not _SECONDS.search(cell.text):
        raise _error(cell, "has lost its seconds")
    with suppress(ValueError):
        return datetime.fromisoformat(cell.text)  # far quicker, and what published traces use
    try:
        return parser.parse(cell.text, dayfirst=day_first and bool(_YEAR_LAST.search(cell.text)))
    except (ValueError, OverflowError):
        raise _error(cell, "is not a date and time") from None


def _error(cell: Cell, problem: str) -> LineError:
    return LineError(cell.line, f"TIMESTAMP {cell.text!r} {problem}; {_ADVICE}")
