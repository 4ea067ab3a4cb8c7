"""The log of every process: one line for each record, as text or as JSON, on standard error."""

import json
import logging
import os
import re
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from select import PIPE_BUF
from typing import Literal

LogLevel = Literal["debug", "info", "warning", "error", "critical"]
LogFormat = Literal["text", "json"]

_PACKAGES = "pdloop", "pd", "router", "stage", "transport"
_REQUEST_LOG = "router.monitoring.request_log"
_NEEDS_NO_QUOTES = re.compile(r"[\w./:,{}-]+", re.ASCII)
_MAX_UNWRITTEN = 2**14
_GATHER_S = 0.1
_FLUSH_S = 1


@dataclass(frozen=True)
class LogSettings:
    level: LogLevel = "info"
    format: LogFormat = "text"


def set_up_logging(settings: LogSettings, worker: str | None = None) -> None:
    """Libraries log only their warnings, since their other lines may hold users' text."""
    level = logging.getLevelNamesMapping()[settings.level.upper()]
    formatter, handler = Formatter(settings.format, worker), logging.StreamHandler()
    handler.setFormatter(formatter)
    if worker and settings.format == "text" and sys.stderr.isatty():
        handler.addFilter(_erase_progress_bar)
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    if settings.format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)
    if worker is None and level <= logging.INFO:
        requests = logging.getLogger(_REQUEST_LOG)
        requests.handlers, requests.propagate = [_BackgroundHandler(formatter)], False


def _erase_progress_bar(_: logging.LogRecord) -> bool:
    """Clear the terminal's line, on which the supervisor may be drawing its bar."""
    sys.stderr.write("\r\x1b[K")
    return True


class Formatter(logging.Formatter):
    """A record's `fields`, which it gets through `extra`, follow its message."""

    def __init__(self, kind: LogFormat, worker: str | None = None) -> None:
        super().__init__()
        self._is_json, self._worker = kind == "json", worker

    def format(self, record: logging.LogRecord) -> str:
        message, fields = record.getMessage(), getattr(record, "fields", {})
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._is_json:
            moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            line = {"time": moment, "level": record.levelname.lower(), "worker": self._worker}
            line |= {"message": message, **fields, "exception": trace}
            return json.dumps({name: value for name, value in line.items() if value is not None})
        words = [self.formatTime(record), record.levelname]
        words += [f"{self._worker}: {message}" if self._worker else message]
        words += (f"{name}={_quoted(str(value))}" for name, value in fields.items())
        return " ".join(words) + (f"\n{trace}" if trace else "")


def _quoted(text: str) -> str:
    return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)


class _BackgroundHandler(logging.Handler):
    """This handler writes from a thread, and drops lines if nobody reads the log.

    It gathers lines, so that a busy router wakes the thread only ten times a second.
    """

    def __init__(self, formatter: logging.Formatter) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self._unwritten: deque[logging.LogRecord] = deque()
        self._has_work, self._dropped = threading.Event(), 0
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._unwritten) == _MAX_UNWRITTEN:
            self._dropped += 1
            return
        if self._dropped:
            record.fields = {**getattr(record, "fields", {}), "lines_dropped": self._dropped}
            self._dropped = 0
        self._unwritten.append(record)
        if not self._has_work.is_set():
            self._has_work.set()

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_S
        while self._unwritten and time.monotonic() < deadline:
            time.sleep(_GATHER_S)

    def _run(self) -> None:
        while self._has_work.wait():
            time.sleep(_GATHER_S)
            self._has_work.clear()
            records, text = list(self._unwritten), b""
            for line in (f"{self.format(record)}\n".encode() for record in records):
                if len(text + line) > PIPE_BUF:  # or a worker's line could land inside one of ours
                    _write(text)
                    text = b""
                text += line
            _write(text)
            for _ in records:
                self._unwritten.popleft()


def _write(text: bytes) -> None:
    with suppress(OSError):  # a full disk, or a closed pipe
        os.write(sys.stderr.fileno(), text)
