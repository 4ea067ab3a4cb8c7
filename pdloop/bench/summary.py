"""Computing a run's figures from its records."""

from collections import Counter

import numpy as np

from pdloop.bench.result import Percentiles, Record, RunSummary, Settings, TurnsSummary


def summarise(records: list[Record], settings: Settings) -> RunSummary:
    completed = [record for record in records if not record.failure]
    failures = Counter(record.failure.cause for record in records if record.failure)
    duration_s = max((record.end_s for record in records), default=0.0)
    output_tokens = sum(record.output_tokens for record in completed)
    cached = [record.cached_tokens for record in completed if record.cached_tokens is not None]
    has_limits = settings.max_ttft_ms or settings.max_gap_ms
    good = sum(_is_good(record, settings) for record in completed) if has_limits else None

    def per_second(count: int) -> float:
        return count / duration_s if count else 0.0

    return RunSummary(
        completed=len(completed),
        failed=failures.total(),
        unfinished=settings.workload.requests - len(records),
        short=sum(record.output_tokens < record.output_len for record in completed),
        failures=dict(failures.most_common()),
        duration_s=duration_s,
        requests_per_s=per_second(len(completed)),
        output_tokens_per_s=per_second(output_tokens),
        input_tokens=sum(record.input_len for record in completed),
        output_tokens=output_tokens,
        cached_tokens=sum(cached) if cached else None,
        ttft_ms=_first_tokens(completed),
        gap_ms=_percentiles([gap for record in completed for gap in record.gaps_ms]),
        good=good,
        goodput_per_s=None if good is None else per_second(good),
        turns=_summarise_turns(completed),
    )


def _summarise_turns(completed: list[Record]) -> TurnsSummary | None:
    if not (turns := [(record, record.turn) for record in completed if record.turn]):
        return None
    computed = [r.input_len - r.cached_tokens for r, _ in turns if r.cached_tokens is not None]
    return TurnsSummary(
        first_ttft_ms=_first_tokens([record for record, turn in turns if not turn.number]),
        later_ttft_ms=_first_tokens([record for record, turn in turns if turn.number]),
        ideal_tokens=sum(turn.ideal_tokens for _, turn in turns),
        computed_tokens=sum(computed) if len(computed) == len(turns) else None,
        without_cached_tokens=len(turns) - len(computed),
        without_token_ids=sum(not turn.has_token_ids for _, turn in turns),
    )


def _first_tokens(records: list[Record]) -> Percentiles | None:
    return _percentiles([record.ttft_ms for record in records if record.ttft_ms is not None])


def _is_good(record: Record, settings: Settings) -> bool:
    if record.output_tokens < record.output_len or record.ttft_ms is None:
        return False
    late = settings.max_ttft_ms and record.ttft_ms > settings.max_ttft_ms
    stalled = settings.max_gap_ms and max(record.gaps_ms, default=0) > settings.max_gap_ms
    return not (late or stalled)


def _percentiles(values: list[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, [50, 90, 99]).round(3).tolist()) if values else None
