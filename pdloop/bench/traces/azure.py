"""Azure's traces: a table, as published or as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator

from pdloop.bench.traces import times
from pdloop.bench.traces.rows import Cell, LineError, TraceRow, normalise

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_DELIMITERS = ",;\t|"
# The mark between thousands is the same throughout, and is not the decimal mark. U+FFFD is
# how a code page's no-break space arrives.
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019\ufffd\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?")
_UNGROUPED = re.compile(r"(\d{1,15})(?:[.,]0+)?")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[Ee]\+?0?\d")


def read(lines: list[str]) -> list[TraceRow]:
    if not any(map(str.strip, lines)):
        return []
    start, delimiter, header = _find_header(lines)
    indices = [header.index(normalise(name)) for name in COLUMNS]
    stamps, inputs, outputs = columns = [list[Cell]() for _ in COLUMNS]
    for line, cells in _records(lines, start, delimiter):
        if any(cells[len(header) :]):
            raise LineError(line, f"more cells than the header's {len(header)}")
        for name, index, column in zip(COLUMNS, indices, columns, strict=True):
            if index >= len(cells) or not cells[index]:
                raise LineError(line, f"{name} is empty")
            column.append(Cell(line, cells[index]))
    if not stamps:
        return []
    input_lens, output_lens = _counts(COLUMNS[1], inputs), _counts(COLUMNS[2], outputs)
    return list(map(TraceRow, times.seconds(stamps), input_lens, output_lens))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its column names."""
    nearest, lacking = 1, list(COLUMNS)
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            names = [normalise(name) for name in line.split(delimiter)]
            missing = [name for name in COLUMNS if normalise(name) not in names]
            if not missing:
                header = [normalise(name) for name in next(csv.reader([line], delimiter=delimiter))]
                if all(normalise(name) in header for name in COLUMNS):
                    return number, delimiter, header
                raise LineError(number, "the whole header is quoted as one cell")
            if len(missing) < len(lacking):
                nearest, lacking = number, missing
    raise LineError(
        nearest, f"neither Mooncake's JSON nor Azure's header: no column {', '.join(lacking)}"
    )


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with the number of its first line."""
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
    """Read token counts. 1.234 has grouped thousands, but a column of only x.000 is ambiguous."""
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
