"""The cluster's counters, for Prometheus. After the prefix, names follow vLLM's."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric

from router.fleet import Fleet

CONTENT_TYPE = CONTENT_TYPE_LATEST


def render(fleet: Fleet) -> bytes:
    return generate_latest(_WorkerTotals(fleet))


@dataclass(frozen=True)
class _WorkerTotals:
    fleet: Fleet

    def collect(self) -> Iterator[Metric]:
        preemptions = _counter("num_preemptions", "Requests put out to make room.", "mode")
        drafted = _counter("spec_decode_num_draft_tokens", "Tokens drafted.")
        accepted = _counter("spec_decode_num_accepted_tokens", "Drafts that were right.")
        for name, worker in self.fleet.workers.items():
            for mode, count in worker.totals.preemptions.items():
                preemptions.add_metric([name, mode], count)
            drafted.add_metric([name], worker.totals.drafted)
            accepted.add_metric([name], worker.totals.accepted)
        yield from (preemptions, drafted, accepted)


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"pdloop_{name}", text, labels=["worker", *labels])
