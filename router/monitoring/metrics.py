"""What the routers count for Prometheus. After the prefix, names and labels follow vLLM's.

The routers do the counting, so a request counts once even if it is split or resumed. Their counts
are plain numbers, which the supervisor adds up.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.generation import Generation
from router.monitoring.request_log import RequestLog
from router.supervision import Totals
from stage.api import FinishReason, LoadedTokens

# The bucket bounds of histograms, by unit.
_MANTISSAS = (1, 1.5, 2.5, 4, 6)
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in _MANTISSAS]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_LOOPS = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64]

_COMPLETE = FinishReason.STOP, FinishReason.LENGTH
# Where a prompt token's KV may come from, each with vLLM's coarser name for that source.
_ORIGINS = {"computed": "local_compute", "pool": "local_cache_hit"}
_ORIGINS |= dict.fromkeys(LoadedTokens._fields, "external_kv_transfer")
HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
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
COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked up in the cache.",
    "prefix_cache_hits": "Prompt tokens found in the cache.",
    "resumes": "Attempts that a fault has ended.",
    "handoff_failures": "Hand-offs that failed.",
    "worker_failures": "Workers that were lost.",
}
# In the totals, a space stands before each value of a counter's labels.
LABELLED_COUNTERS = {
    "request_success": ("Sequences that have finished.", ["finished_reason"]),
    "http_requests": ("HTTP requests.", ["route", "status"]),
    "prompt_tokens_by_source": ("Prompt tokens by where their KV came from.", ["source", "origin"]),
}
TENANT_COUNTERS = {
    "tenant_sequences": "A tenant's sequences that have ended.",
    "tenant_prompt_tokens": "Tokens of a tenant's prompts.",
    "tenant_cached_tokens": "Of those, the ones that were found in a cache.",
    "tenant_generation_tokens": "Tokens generated for a tenant's sequences that have ended.",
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
        self._histograms = {name: _Histogram(bounds) for name, (_, bounds) in HISTOGRAMS.items()}
        self._prompt_tokens = Counter[str]()  # by origin
        self._by_tenant = Counter[str]()  # by a counter's name, a space and the tenant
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
            prompt, cached = len(generation.request.prompt), stats.cached_tokens
            self._count(generation.tenant, prompt_tokens=prompt, cached_tokens=cached)

    def on_tokens(self, depths: Sequence[int], gaps_s: Sequence[float]) -> None:
        self._histograms["exit_depth"].observe_all(depths)
        self._histograms["inter_token_latency_seconds"].observe_all(gaps_s)

    def on_finish(self, generation: Generation) -> None:
        assert generation.finish_reason is not None
        self._finish_reasons[generation.finish_reason] += 1
        self._count(generation.tenant, sequences=1, generation_tokens=generation.num_outputs)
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
        counts |= self._by_tenant
        histograms = {name: histogram.cells for name, histogram in self._histograms.items()}
        return histograms | {name: [count] for name, count in counts.items()}

    def _count(self, tenant: str, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._by_tenant[f"tenant_{name} {tenant}"] += amount

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)


def prompt_tokens_by_origin(totals: Totals) -> dict[str, int]:
    return {origin: int(totals.get(_origin_key(origin), [0])[0]) for origin in _ORIGINS}


def _origin_key(origin: str) -> str:
    return f"prompt_tokens_by_source {_ORIGINS[origin]} {origin}"
