"""Reading request traces. The content tells the format, so the file may have any name."""

import io
import json
from pathlib import Path

from pdloop import checks
from pdloop.bench.traces import azure, mooncake
from pdloop.bench.traces.rows import LineError, TraceRow
from stage.api import SetupError


def read_trace(path: Path) -> list[TraceRow]:
    data = checks.read(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"\xfd7zXZ")):
        raise SetupError(f"{path} is a workbook or an archive; save it as CSV, or unpack it")
    # Only ASCII matters in a trace, so a title in any code page does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    lines = io.StringIO(text, newline=None).readlines()
    is_json = any(line.lstrip().startswith("{") for line in lines)
    try:
        rows = mooncake.read(lines) if is_json else azure.read(lines)
    except LineError as error:
        if is_json and '"requests"' in text:
            raise SetupError(f"{path} seems to be a conversation; give its folder") from None
        raise SetupError(f"{path}, {error}") from None
    if not rows:
        raise SetupError(f"{path} holds no requests")
    return rows
