"""The cluster's Prometheus metrics. After the prefix, names and labels follow vLLM's.

The router does the counting, so a request counts once even if it is split or resumed.
"""

from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.generation import Generation
from router.fleet.workers import Fleet, WorkerHandle, WorkerState
from router.monitoring.request_log import RequestLog
from stage.api import FinishReason, Token

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The bucket bounds of histograms, by unit.
_MANTISSAS = (1, 1.5, 2.5, 4, 6)
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in _MANTISSAS]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_LOOPS = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64]

_COMPLETE = FinishReason.STOP, FinishReason.LENGTH
_INTERVALS = {
    "queue": "From arrival until a worker starts on the prompt.",
    "prefill": "Computing the prompt.",
    "transfer": "From the end of a split prompt to its first token.",
    "decode": "From the first token to the last.",
}
_WorkerMetrics = dict[str, tuple[str, Callable[[WorkerHandle], float]]]  # name: help, getter
_WORKER_GAUGES: _WorkerMetrics = {
    "kv_cache_usage_perc": (
        "The share of the pool that requests hold, from 0 to 1.",
        lambda worker: worker.stats.pages_used / max(1, worker.pages),
    ),
    "kv_pages_used": ("Pages that requests hold.", lambda worker: worker.stats.pages_used),
    "kv_pages_quarantined": (
        "Pages that wait for the reads of an abandoned hand-off to end.",
        lambda worker: worker.stats.quarantined_pages,
    ),
    "kv_pages": ("Pages in the pool.", lambda worker: worker.pages),
    "leases": ("Open hand-offs.", lambda worker: worker.stats.leases),
    "worker_requests": ("Requests on the worker.", lambda worker: worker.stats.requests),
    "worker_up": ("1 if the worker is ready.", lambda worker: worker.state is WorkerState.READY),
}
_WORKER_COUNTERS: _WorkerMetrics = {
    "spec_decode_num_draft_tokens": ("Tokens drafted.", lambda worker: worker.stats.drafted),
    "spec_decode_num_accepted_tokens": ("Drafts accepted.", lambda worker: worker.stats.accepted),
    "transfer_bytes": ("KV read from other workers.", lambda worker: worker.stats.transfer_bytes),
    "transfer_seconds": ("Time spent on KV transfers.", lambda worker: worker.stats.transfer_s),
}


class _FastHistogram:
    """This histogram is cheap enough for every token. The library's locks and scans its buckets."""

    def __init__(self, bounds: Sequence[float], name: str, text: str) -> None:
        self._bounds, self._name, self._text = bounds, name, text
        self.counts, self._sum = [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, model: str) -> Any:
        family = _family(HistogramMetricFamily, self._name, self._text)
        bounds = [*map(str, map(float, self._bounds)), "+Inf"]
        buckets = list(zip(bounds, accumulate(self.counts), strict=True))
        family.add_metric([model], buckets, self._sum)
        return family


class Metrics:
    def __init__(
        self, model: str, fleet: Fleet, dispatcher: Dispatcher, request_log: RequestLog
    ) -> None:
        self._request_log = request_log
        self._model, self._fleet, self._dispatcher = model, fleet, dispatcher
        self._registry = CollectorRegistry()
        self._registry.register(self)
        histogram, counter = self._histogram, self._counter

        self._ttft = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gap = _FastHistogram(
            _SECONDS, "inter_token_latency_seconds", "Between two tokens of a stream."
        )
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._intervals = {
            interval: histogram(f"request_{interval}_time_seconds", text)
            for interval, text in _INTERVALS.items()
        }
        self._prompt_sizes = histogram("request_prompt_tokens", "Lengths of prompts.", _TOKENS)
        self._reply_sizes = histogram("request_generation_tokens", "Lengths of replies.", _TOKENS)
        self._longest = histogram(
            "request_max_num_generation_tokens", "The longest reply of each request.", _TOKENS
        )
        self._inference = histogram(
            "request_inference_time_seconds", "From the start of the prompt to the last token."
        )
        self._mean_gap = histogram(
            "request_time_per_output_token_seconds", "The mean gap between a sequence's tokens."
        )
        self._depths = _FastHistogram(_LOOPS, "exit_depth", "Loops run for a token.")

        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self._finish_reasons = Tally(stop=0, length=0, abort=0, error=0)

        waiting = self._register(Gauge, "num_requests_waiting", "Sequences with no token yet.")
        waiting.set_function(lambda: len(dispatcher.limiter))
        running = self._register(Gauge, "num_requests_running", "Sequences past their first token.")
        running.set_function(lambda: len(dispatcher.unfinished) - len(dispatcher.limiter))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def on_first_token(self, generation: Generation) -> None:
        timeline, length = generation.timeline, len(generation.request.prompt)
        self._ttft.observe(timeline.first_token - timeline.arrived)
        is_split = generation.pair and generation.pair.is_split
        for interval in ("queue", "prefill", "transfer") if is_split else ("queue", "prefill"):
            self._intervals[interval].observe(timeline.intervals[interval])
        if not generation.is_follower:
            self._prompt_tokens.inc(length)
            self._queries.inc(length)
            self._hits.inc(generation.prefill_stats.cached_tokens)

    def on_token(self, token: Token, gap_s: float | None) -> None:
        self._depths.observe(token.depth)
        if gap_s is not None:
            self._gap.observe(gap_s)

    def on_finish(self, generation: Generation) -> None:
        assert generation.finish_reason is not None
        self._finish_reasons[generation.finish_reason] += 1
        if generation.finish_reason in _COMPLETE:
            timeline = generation.timeline
            self._latency.observe(timeline.last_token - timeline.arrived)
            self._intervals["decode"].observe(timeline.intervals["decode"])
            self._prompt_sizes.observe(len(generation.request.prompt))
            self._reply_sizes.observe(generation.num_outputs)
            self._inference.observe(timeline.last_token - timeline.started)
            if (gaps := generation.num_outputs - 1) > 0:
                self._mean_gap.observe(timeline.intervals["decode"] / gaps)

    def on_request_end(self, generations: Sequence[Generation]) -> None:
        if all(each.finish_reason in _COMPLETE for each in generations):
            self._longest.observe(max(each.num_outputs for each in generations))

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are counted outside the registry. It calls this at each scrape."""
        text = "Sequences that have finished."
        finished = _family(CounterMetricFamily, "request_success", text, "finished_reason")
        for finish_reason, count in self._finish_reasons.items():
            finished.add_metric([self._model, finish_reason], count)
        yield from (finished, self._gap.family(self._model), self._depths.family(self._model))
        requests = _family(
            CounterMetricFamily, "http_requests", "HTTP requests.", "route", "status"
        )
        for (route, status), count in self._request_log.counts.items():
            requests.add_metric([self._model, route, str(status)], count)
        yield requests
        for name, text, count in (
            ("generation_tokens", "Tokens generated.", sum(self._depths.counts)),
            ("resumes", "Attempts that a fault has ended.", self._dispatcher.resumes),
            ("handoff_failures", "Hand-offs that failed.", self._dispatcher.failed_handoffs),
            ("worker_failures", "Workers that were lost.", self._fleet.num_failures),
        ):
            total = _family(CounterMetricFamily, name, text)
            total.add_metric([self._model], count)
            yield total

        workers = [([self._model, w.id, w.role], w) for w in self._fleet.workers.values()]
        kinds = (GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)
        for kind, metrics in kinds:
            for name, (text, read) in metrics.items():
                family = _family(kind, name, text, "worker", "role")
                for labels, worker in workers:
                    family.add_metric(labels, read(worker))
                yield family
        text = "Requests preempted to make room."
        family = _family(CounterMetricFamily, "num_preemptions", text, "worker", "role", "mode")
        for labels, worker in workers:
            for mode, count in worker.stats.preemptions.items():
                family.add_metric([*labels, mode], count)
        yield family

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Any:
        return self._register(Histogram, name, text, buckets=buckets)

    def _counter(self, name: str, text: str) -> Any:
        return self._register(Counter, name, text)

    def _register(self, kind: type, name: str, text: str, **options: Any) -> Any:
        metric = kind(f"pdloop_{name}", text, ["model_name"], registry=self._registry, **options)
        return metric.labels(self._model)


def _family(kind: type, name: str, text: str, *labels: str) -> Any:
    return kind(f"pdloop_{name}", text, labels=["model_name", *labels])
