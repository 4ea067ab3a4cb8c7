"""Mooncake's traces: one JSON object a line."""

from itertools import dropwhile
from typing import Annotated, Any

import msgspec

from pdloop.bench.traces.rows import LineError, TraceRow, normalise

_Length = Annotated[int, msgspec.Meta(ge=0)]


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, lt=1e18)]  # milliseconds
    input_length: _Length
    output_length: _Length
    hash_ids: tuple[int, ...] | None = None


_FIELDS = {normalise(name): name for name in _Line.__struct_fields__}


def read(lines: list[str]) -> list[TraceRow]:
    below_title = dropwhile(lambda pair: not set(pair[1]) & set("{}"), enumerate(lines, 1))
    return [_row(number, line) for number, line in below_title if line.strip()]


def _row(number: int, text: str) -> TraceRow:
    try:
        raw = msgspec.json.decode(text.strip(), type=dict[str, Any])
        fields = {_FIELDS.get(normalise(name), name): value for name, value in raw.items()}
        line = msgspec.convert(fields, _Line, strict=False)
    except msgspec.DecodeError as error:
        raise LineError(number, f"not one request in Mooncake's format: {error}") from None
    return TraceRow(
        line.timestamp / 1000, line.input_length, line.output_length, line.hash_ids or ()
    )
