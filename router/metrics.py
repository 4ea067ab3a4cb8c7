"""The cluster's figures, for Prometheus. After the prefix, names follow vLLM's."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric

from router.fleet import Fleet

CONTENT_TYPE = CONTENT_TYPE_LATEST

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOTALS = {
    "drafted": ("spec_decode_num_draft_tokens", "Tokens drafted."),
    "accepted": ("spec_decode_num_accepted_tokens", "Drafts that were right."),
    "transfer_bytes": ("transfer_bytes", "KV read from other workers."),
    "transfer_s": ("transfer_seconds", "The time from the start to the end of those reads."),
}


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.first_token = _histogram("time_to_first_token", "From placement to the first token.")
        self.handoff = _histogram("handoff", "From the end of a split prompt to its first token.")

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from (*self.first_token.collect(), *self.handoff.collect())
        preemptions = _counter("num_preemptions", "Requests put out to make room.", "mode")
        counters = {total: _counter(name, text) for total, (name, text) in _TOTALS.items()}
        for name, worker in self._fleet.workers.items():
            for mode, count in worker.totals.preemptions.items():
                preemptions.add_metric([name, mode], count)
            for total, counter in counters.items():
                counter.add_metric([name], getattr(worker.totals, total))
        yield from (preemptions, *counters.values())


def _histogram(name: str, text: str) -> Histogram:
    return Histogram(f"pdloop_{name}_seconds", text, buckets=_SECONDS, registry=None)


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"pdloop_{name}", text, labels=["worker", *labels])
