"""The cluster's Prometheus metrics. After the prefix, names and labels follow vLLM's.

The routers do the counting, so a request counts once even if it is split or resumed. Their counts
are plain numbers, which the supervisor adds up.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.generation import Generation
from router.fleet.handle import WorkerHandle
from router.fleet.workers import Fleet
from router.monitoring.request_log import RequestLog
from router.supervision import Activity, Totals, WorkerState
from stage.api import FinishReason, LoadedTokens

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The bucket bounds of histograms, by unit.
_MANTISSAS = (1, 1.5, 2.5, 4, 6)
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in _MANTISSAS]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_LOOPS = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64]

_COMPLETE = FinishReason.STOP, FinishReason.LENGTH
# Where a prompt token's KV may come from, each with vLLM's coarser name for that source.
_ORIGINS = {"computed": "local_compute", "pool": "local_cache_hit"}
_ORIGINS |= dict.fromkeys(LoadedTokens._fields, "external_kv_transfer")
_HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _SECONDS),
    "inter_token_latency_seconds": ("Between two tokens of a stream.", _SECONDS),
    "e2e_request_latency_seconds": ("From arrival to the last token.", _SECONDS),
    "request_queue_time_seconds": ("From arrival until a worker starts on the prompt.", _SECONDS),
    "request_prefill_time_seconds": ("Computing the prompt.", _SECONDS),
    "request_transfer_time_seconds": (
        "From the end of a split prompt to its first token.",
        _SECONDS,
    ),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "request_inference_time_seconds": ("From the start of the prompt to the last token.", _SECONDS),
    "request_time_per_output_token_seconds": (
        "The mean gap between a sequence's tokens.",
        _SECONDS,
    ),
    "request_prompt_tokens": ("Lengths of prompts.", _TOKENS),
    "request_generation_tokens": ("Lengths of replies.", _TOKENS),
    "request_max_num_generation_tokens": ("The longest reply of each request.", _TOKENS),
    "exit_depth": ("Loops run for a token.", _LOOPS),
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked up in the cache.",
    "prefix_cache_hits": "Prompt tokens found in the cache.",
    "resumes": "Attempts that a fault has ended.",
    "handoff_failures": "Hand-offs that failed.",
    "worker_failures": "Workers that were lost.",
}
# In the totals, a space stands before each value of a counter's labels.
_LABELLED_COUNTERS = {
    "request_success": ("Sequences that have finished.", ["finished_reason"]),
    "http_requests": ("HTTP requests.", ["route", "status"]),
    "prompt_tokens_by_source": ("Prompt tokens by where their KV came from.", ["source", "origin"]),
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
    "encoded_frames": ("Images or tiles encoded.", lambda worker: worker.stats.encoded_frames),
    "transfer_bytes": ("KV read from other workers.", lambda worker: worker.stats.transfer_bytes),
    "transfer_seconds": ("Time spent on KV transfers.", lambda worker: worker.stats.transfer_s),
}
_TIER_GAUGES = {  # in the order of `TierUsage`
    "kv_tier_used_bytes": "KV that is held or cached in a tier. Workers share a disk.",
    "kv_tier_max_bytes": "The size of a tier. Workers share a disk.",
}


class _Histogram:
    """A histogram's cells are a count for each bucket, and then the sum."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self.cells = bounds, [0.0] * (len(bounds) + 2)

    def observe(self, value: float) -> None:
        self.cells[bisect_left(self._bounds, value)] += 1
        self.cells[-1] += value

    def observe_all(self, values: Sequence[float]) -> None:
        ordered = sorted(values)
        ends = [*(bisect_right(ordered, bound) for bound in self._bounds), len(ordered)]
        for bucket, (start, stop) in enumerate(pairwise([0, *ends])):
            self.cells[bucket] += stop - start
        self.cells[-1] += sum(ordered)


class Counts:
    """One router's counts of its requests."""

    def __init__(self) -> None:
        self._histograms = {name: _Histogram(bounds) for name, (_, bounds) in _HISTOGRAMS.items()}
        self._prompt_tokens = Counter[str]()  # by origin
        self._finish_reasons = dict.fromkeys(["stop", "length", "abort", "error"], 0)

    def on_first_token(self, generation: Generation) -> None:
        timeline, intervals = generation.timeline, generation.timeline.intervals
        self._observe(
            time_to_first_token_seconds=timeline.first_token - timeline.arrived,
            request_queue_time_seconds=intervals["queue"],
            request_prefill_time_seconds=intervals["prefill"],
        )
        if generation.pair and generation.pair.is_split:
            self._observe(request_transfer_time_seconds=intervals["transfer"])
        if not generation.is_follower:
            stats, tokens = generation.prefill_stats, self._prompt_tokens
            tokens["computed"] += len(generation.request.prompt) - stats.cached_tokens
            tokens["pool"] += stats.cached_tokens - sum(stats.loaded_tokens)
            tokens.update(stats.loaded_tokens._asdict())

    def on_tokens(self, depths: Sequence[int], gaps_s: Sequence[float]) -> None:
        self._histograms["exit_depth"].observe_all(depths)
        self._histograms["inter_token_latency_seconds"].observe_all(gaps_s)

    def on_finish(self, generation: Generation) -> None:
        assert generation.finish_reason is not None
        self._finish_reasons[generation.finish_reason] += 1
        if generation.finish_reason in _COMPLETE:
            timeline, decode_s = generation.timeline, generation.timeline.intervals["decode"]
            self._observe(
                e2e_request_latency_seconds=timeline.last_token - timeline.arrived,
                request_decode_time_seconds=decode_s,
                request_inference_time_seconds=timeline.last_token - timeline.started,
                request_prompt_tokens=len(generation.request.prompt),
                request_generation_tokens=generation.num_outputs,
            )
            if (gaps := generation.num_outputs - 1) > 0:
                self._observe(request_time_per_output_token_seconds=decode_s / gaps)

    def on_request_end(self, generations: Sequence[Generation]) -> None:
        if all(each.finish_reason in _COMPLETE for each in generations):
            longest = max(each.num_outputs for each in generations)
            self._observe(request_max_num_generation_tokens=longest)

    def totals(self, dispatcher: Dispatcher, request_log: RequestLog) -> Totals:
        prompt_tokens = self._prompt_tokens.total()
        counts = {
            "prompt_tokens": prompt_tokens,
            "generation_tokens": sum(self._histograms["exit_depth"].cells[:-1]),
            "prefix_cache_queries": prompt_tokens,
            "prefix_cache_hits": prompt_tokens - self._prompt_tokens["computed"],
            "resumes": dispatcher.resumes,
            "handoff_failures": dispatcher.failed_handoffs,
        }
        counts |= {_origin_key(origin): self._prompt_tokens[origin] for origin in _ORIGINS}
        counts |= {f"request_success {why}": n for why, n in self._finish_reasons.items()}
        counts |= {
            f"http_requests {r} {status}": n for (r, status), n in request_log.counts.items()
        }
        histograms = {name: histogram.cells for name, histogram in self._histograms.items()}
        return histograms | {name: [count] for name, count in counts.items()}

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)


def prompt_tokens_by_origin(totals: Totals) -> dict[str, int]:
    return {origin: int(totals.get(_origin_key(origin), [0])[0]) for origin in _ORIGINS}


def _origin_key(origin: str) -> str:
    return f"prompt_tokens_by_source {_ORIGINS[origin]} {origin}"


def render(model: str, activity: Activity, fleet: Fleet, began: float) -> bytes:
    totals = activity.totals | {"worker_failures": [float(fleet.num_failures)]}
    families = [*_counted(model, totals, began), *_gauges(model, activity), *_workers(model, fleet)]
    registry: Any = SimpleNamespace(collect=lambda: families)
    return generate_latest(registry)


def _counted(model: str, totals: Totals, began: float) -> Iterator[Metric]:
    for name, (text, bounds) in _HISTOGRAMS.items():
        family, (*counts, total) = _family(HistogramMetricFamily, name, text), totals[name]
        labels = [*map(str, map(float, bounds)), "+Inf"]
        family.add_metric([model], list(zip(labels, accumulate(counts), strict=True)), total)
        family.add_sample(f"{family.name}_created", {"model_name": model}, began)
        yield family
    for name, text in _COUNTERS.items():
        family = _family(CounterMetricFamily, name, text)
        family.add_metric([model], totals[name][0], began)
        yield family
    for name, (text, labels) in _LABELLED_COUNTERS.items():
        family = _family(CounterMetricFamily, name, text, *labels)
        for key, cells in totals.items():
            if key.startswith(f"{name} "):
                family.add_metric([model, *key.split()[1:]], cells[0])
        yield family


def _gauges(model: str, activity: Activity) -> Iterator[Metric]:
    for name, text, value in (
        ("num_requests_waiting", "Sequences with no token yet.", activity.waiting),
        ("num_requests_running", "Sequences past their first token.", activity.running),
    ):
        family = _family(GaugeMetricFamily, name, text)
        family.add_metric([model], value)
        yield family


def _workers(model: str, fleet: Fleet) -> Iterator[Metric]:
    workers = [([model, worker.id, worker.role], worker) for worker in fleet.workers.values()]
    for kind, metrics in (
        (GaugeMetricFamily, _WORKER_GAUGES),
        (CounterMetricFamily, _WORKER_COUNTERS),
    ):
        for name, (text, read) in metrics.items():
            family = _family(kind, name, text, "worker", "role")
            for labels, worker in workers:
                family.add_metric(labels, read(worker))
            yield family
    for place, (name, text) in enumerate(_TIER_GAUGES.items()):
        family = _family(GaugeMetricFamily, name, text, "worker", "role", "tier")
        for labels, worker in workers:
            for tier, usage in worker.stats.tiers.items():
                family.add_metric([*labels, tier], usage[place])
        yield family
    text = "Requests preempted to make room."
    family = _family(CounterMetricFamily, "num_preemptions", text, "worker", "role", "mode")
    for labels, worker in workers:
        for mode, count in worker.stats.preemptions.items():
            family.add_metric([*labels, mode], count)
    yield family


def _family(kind: type, name: str, text: str, *labels: str) -> Any:
    return kind(f"pdloop_{name}", text, labels=["model_name", *labels])
