"""Workers' steps and the router's requests in the Trace Event Format, which Perfetto opens."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from router.monitoring.history import RequestRecord
from stage.api import StepRecord

Event = dict[str, Any]

_NOT_ARGUMENTS = ("arrived", "intervals", "interruptions")
_ROUTER_PID = 1  # processes are numbered from here, since real pids could repeat across hosts


def trace(
    steps: Mapping[str, Sequence[StepRecord]], records: Sequence[RequestRecord]
) -> dict[str, Any]:
    events = [_metadata("process_name", _ROUTER_PID, _ROUTER_PID, "router")]
    for thread, record in enumerate(records, _ROUTER_PID + len(steps) + 1):
        events += _request_events(thread, record)
    for process, (worker, worker_steps) in enumerate(steps.items(), _ROUTER_PID + 1):
        events.append(_metadata("process_name", process, process, worker))
        events.append(_metadata("thread_name", process, process, "steps"))
        for work, began, seconds, sequences, rows, context in worker_steps:
            sizes = {"sequences": sequences, "rows": rows, "context tokens": context}
            events.append(_slice(work, process, process, began, seconds) | {"args": sizes})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _request_events(thread: int, record: RequestRecord) -> Iterator[Event]:
    yield _metadata("thread_name", _ROUTER_PID, thread, record.id)
    began = record.arrived + time.time() - time.monotonic()
    args = {key: value for key, value in vars(record).items() if key not in _NOT_ARGUMENTS}
    for interval, seconds in record.intervals.items():
        if seconds:
            yield _slice(interval, _ROUTER_PID, thread, began, seconds) | {"args": args}
        began += seconds


def _slice(name: str, process: int, thread: int, began: float, seconds: float) -> Event:
    """Return a slice event, rounded inwards, since viewers drop slices that overlap."""
    times = {"ts": int(began * 1e6) + 1, "dur": max(0, int(seconds * 1e6) - 1)}
    return {"ph": "X", "name": name, "pid": process, "tid": thread, **times}


def _metadata(kind: str, process: int, thread: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name}}
