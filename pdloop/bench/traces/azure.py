"""Azure's traces: a table, as published or as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator

from pdloop.bench.traces import times
from pdloop.bench.traces.rows import Cell, LineError, Row, plain

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_DELIMITERS = ",;\t|"
# The mark between thousands is the same throughout, and is not the decimal mark. U+FFFD is
# how a code page's no-break space arrives.
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019\ufffd\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?")
_UNGROUPED = re.compile(r"(\d{1,15})(?:[.,]0+)?")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[Ee]\+?0?\d")


def read(lines: list[str]) -> list[Row]:
    if not any(map(str.strip, lines)):
        return []
    start, delimiter, header = _find_header(lines)
    places = [header.index(plain(name)) for name in COLUMNS]
    stamps, inputs, outputs = columns = [list[Cell]() for _ in COLUMNS]
    for line, cells in _records(lines, start, delimiter):
        if any(cells[len(header) :]):
            raise LineError(line, f"more cells than the header's {len(header)}")
        for name, place, column in zip(COLUMNS, places, columns, strict=True):
            if place >= len(cells) or not cells[place]:
                raise LineError(line, f"{name} is empty")
            column.append(Cell(line, cells[place]))
    if not stamps:
        return []
    lengths = _counts(COLUMNS[1], inputs), _counts(COLUMNS[2], outputs)
    return [Row(*values) for values in zip(times.seconds(stamps), *lengths, strict=True)]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line, its delimiter and its names."""
    nearest, lacking = 1, list(COLUMNS)
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            names = [plain(name) for name in line.split(delimiter)]
            missing = [name for name in COLUMNS if plain(name) not in names]
            if not missing:
                header = [plain(name) for name in next(csv.reader([line], delimiter=delimiter))]
                if all(plain(name) in header for name in COLUMNS):
                    return number, delimiter, header
                raise LineError(number, "the whole header is quoted as one cell")
            if len(missing) < len(lacking):
                nearest, lacking = number, missing
    raise LineError(
        nearest, f"neither Mooncake's JSON nor Azure's header: no column {', '.join(lacking)}"
    )


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with its first line."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"not valid CSV: {error}") from None


def _counts(name: str, column: list[Cell]) -> list[int]:
    """Counts are whole, so 1.234 is grouped thousands, unless the whole column ends like 1.000."""
    if all(re.fullmatch(r"\d+[.,]000", cell.text) for cell in column):
        line, text = column[0]
        raise LineError(line, f"{name} {text!r} may have decimals or thousands; write plain digits")
    return [_count(name, cell) for cell in column]


def _count(name: str, cell: Cell) -> int:
    if match := _GROUPED.fullmatch(cell.text) or _UNGROUPED.fullmatch(cell.text):
        return int(re.sub(r"\D", "", match[1]))
    if _SCIENTIFIC.fullmatch(cell.text) and (n := float(cell.text.replace(",", "."))).is_integer():
        return int(n)
    raise LineError(cell.line, f"{name} is {cell.text!r}, not a whole number of tokens")
