"""Workers' steps and the router's requests in the Trace Event Format, which Perfetto opens."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from router.monitoring.history import RequestRecord
from stage.api import StepRecord

Event = dict[str, Any]

_ROUTER = 1  # processes are numbered from here: real ids could repeat across hosts


def trace(
    steps: Mapping[str, Sequence[StepRecord]], records: Sequence[RequestRecord]
) -> dict[str, Any]:
    events = [_name("process_name", _ROUTER, _ROUTER, "router")]
    for thread, record in enumerate(records, _ROUTER + len(steps) + 1):
        events += _request(thread, record)
    for process, (worker, own) in enumerate(steps.items(), _ROUTER + 1):
        events.append(_name("process_name", process, process, worker))
        events.append(_name("thread_name", process, process, "steps"))
        for work, began, seconds, sequences, rows, context in own:
            sizes = {"sequences": sequences, "rows": rows, "context tokens": context}
            events.append(_slice(work, process, process, began, seconds) | {"args": sizes})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _request(thread: int, record: RequestRecord) -> Iterator[Event]:
    yield _name("thread_name", _ROUTER, thread, record.id)
    began = record.arrived + time.time() - time.monotonic()
    facts = {
        name: value for name, value in vars(record).items() if name not in ("arrived", "intervals")
    }
    for interval, seconds in record.intervals.items():
        if seconds:
            yield _slice(interval, _ROUTER, thread, began, seconds) | {"args": facts}
        began += seconds


def _slice(name: str, process: int, thread: int, began: float, seconds: float) -> Event:
    """Rounded inwards, since a viewer drops slices that overlap."""
    times = {"ts": int(began * 1e6) + 1, "dur": max(0, int(seconds * 1e6) - 1)}
    return {"ph": "X", "name": name, "pid": process, "tid": thread, **times}


def _name(kind: str, process: int, thread: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name}}
