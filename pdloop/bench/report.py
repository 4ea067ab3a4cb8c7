"""The report that `pdloop bench` prints."""

from collections.abc import Iterator

from pdloop.bench.result import Percentiles, Result, Settings, TurnsSummary, WorkloadSource


def report(result: Result) -> str:
    return "\n".join(f"{name:<14}{text}" for name, text in _rows(result))


def describe(settings: Settings) -> str:
    """Describe the load. Two runs can be compared if their descriptions are equal."""
    source = settings.workload
    shape = source.trace or f"{source.input_len} in, {source.output_len} out"
    amount = _count(source.requests, _noun(source))
    if source.conversations:
        amount += f" in {_count(len(source.conversations), 'conversation')}"
    parts = [f"{amount} of {shape}"]
    if source.skip:
        parts.append(f"after the first {source.skip:,}")
    if source.shrink != 1:
        parts.append(f"shrunk {source.shrink:g} times")
    if reasons := " or ".join(_reasons_to_leave_out(source)):
        parts.append(f"{source.left_out:,} {reasons} left out")
    if settings.clients:
        parts.append(_count(settings.clients, "client"))
    elif settings.rate:
        parts.append(f"Poisson arrivals at {settings.rate:g}/s")
    else:
        parts.append(f"replayed at speed {settings.speed:g}")
    return ", ".join(parts)


def _noun(source: WorkloadSource) -> str:
    return "turn" if source.conversations else "request"


def _reasons_to_leave_out(source: WorkloadSource) -> Iterator[str]:
    if source.turns:
        yield f"under {_count(source.turns, 'turn')}"
    if source.max_len:
        yield f"over {source.max_len:,} tokens"
    if source.max_pause_s is not None:
        yield f"with a pause over {source.max_pause_s:g} s"


def _rows(result: Result) -> Iterator[tuple[str, str]]:
    settings, summary = result.settings, result.summary
    unit = f"{_noun(settings.workload)}s"
    yield "server", f"{settings.model} at {settings.url}"
    yield "load", f"{describe(settings)}, seed {settings.workload.seed}"
    counts = f"{summary.completed:,} completed, {summary.failed:,} failed"
    yield unit, f"{counts}, in {summary.duration_s:.2f} s"
    yield from _problems(result)
    tokens = f"{summary.output_tokens_per_s:,.1f} output tokens/s"
    yield "throughput", f"{summary.requests_per_s:,.3f} {unit}/s, {tokens}"
    yield "first token", _latency(summary.ttft_ms)
    if summary.turns:
        yield " first turns", _latency(summary.turns.first_ttft_ms)
        yield " later turns", _latency(summary.turns.later_ttft_ms)
    yield "token gap", _latency(summary.gap_ms)
    is_partial = summary.turns and summary.turns.without_cached_tokens
    is_known = summary.cached_tokens is not None and not is_partial
    cached = f" ({summary.cached_tokens:,} cached)" if is_known else ""
    yield "tokens", f"{summary.input_tokens:,} in{cached}, {summary.output_tokens:,} out"
    if summary.turns:
        yield from _reuse(summary.turns)
    if summary.good is not None:
        limits = {"first token": settings.max_ttft_ms, "every gap": settings.max_gap_ms}
        within = " and ".join(f"{name} within {ms:g} ms" for name, ms in limits.items() if ms)
        share = f"{summary.good:,} of {summary.completed + summary.failed:,}"
        yield "goodput", f"{summary.goodput_per_s:,.3f} {unit}/s: {share} had {within}"


def _reuse(turns: TurnsSummary) -> Iterator[tuple[str, str]]:
    ideal = f"{turns.ideal_tokens:,}"
    if turns.over_ideal is None:
        cause = f"{_count(turns.without_cached_tokens, 'turn')} came without cached_tokens"
        yield "computed", f"unknown, since {cause}; the ideal is {ideal} prompt tokens"
    else:
        computed = f"{turns.computed_tokens:,} prompt tokens"
        yield "computed", f"{computed}, {turns.over_ideal:.3f} times the ideal of {ideal}"
    if turns.without_token_ids:
        cause = f"{_count(turns.without_token_ids, 'turn')} came without token_ids"
        effect = "random tokens stood in for their replies, and the ideal counts those as new"
        yield "no token ids", f"{cause}, so reuse of replies is not measured: {effect}"


def _problems(result: Result) -> Iterator[tuple[str, str]]:
    summary = result.summary
    failures = [record.failure for record in result.requests if record.failure]
    for cause, count in summary.failures.items():
        example = next(failure.detail for failure in failures if failure.cause == cause)
        yield "failed", f"{count:,} with {cause}" + (f": {example}" if example else "")
    if summary.unfinished:
        yield "interrupted", f"{summary.unfinished:,} did not finish"
    if summary.short:
        yield "short", f"{summary.short:,} had fewer tokens than asked; is ignore_eos supported?"
    if uncounted := sum(not (record.has_usage or record.failure) for record in result.requests):
        yield "no usage", f"{uncounted:,} came without usage, so their chunks count as tokens"


def _latency(ms: Percentiles | None) -> str:
    return f"p50 {ms.p50:,.1f} ms, p90 {ms.p90:,.1f} ms, p99 {ms.p99:,.1f} ms" if ms else "none"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
