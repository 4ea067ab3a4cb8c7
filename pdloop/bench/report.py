"""The report that `pdloop bench` prints."""

from collections.abc import Iterator

from pdloop.bench.result import Percentiles, Result, Settings


def report(result: Result) -> str:
    return "\n".join(f"{name:<14}{text}" for name, text in _rows(result))


def describe(settings: Settings) -> str:
    """Describe the load. Two runs can be compared if their descriptions are equal."""
    source = settings.workload
    shape = source.trace or f"{source.input_len} in, {source.output_len} out"
    parts = [f"{_count(source.requests, 'request')} of {shape}"]
    if source.skip:
        parts.append(f"after the first {source.skip:,}")
    if source.shrink != 1:
        parts.append(f"shrunk {source.shrink:g} times")
    if source.max_len:
        parts.append(f"{source.left_out:,} over {source.max_len:,} tokens left out")
    if settings.clients:
        parts.append(_count(settings.clients, "client"))
    elif settings.rate:
        parts.append(f"Poisson arrivals at {settings.rate:g}/s")
    else:
        parts.append(f"replayed at speed {settings.speed:g}")
    return ", ".join(parts)


def _rows(result: Result) -> Iterator[tuple[str, str]]:
    settings, summary = result.settings, result.summary
    yield "server", f"{settings.model} at {settings.url}"
    yield "load", f"{describe(settings)}, seed {settings.workload.seed}"
    counts = f"{summary.completed:,} completed, {summary.failed:,} failed"
    yield "requests", f"{counts}, in {summary.duration_s:.2f} s"
    yield from _problems(result)
    tokens = f"{summary.output_tokens_per_s:,.1f} output tokens/s"
    yield "throughput", f"{summary.requests_per_s:,.3f} requests/s, {tokens}"
    yield "first token", _latency(summary.ttft_ms)
    yield "token gap", _latency(summary.gap_ms)
    cached = "" if summary.cached_tokens is None else f" ({summary.cached_tokens:,} cached)"
    yield "tokens", f"{summary.input_tokens:,} in{cached}, {summary.output_tokens:,} out"
    if summary.good is not None:
        limits = {"first token": settings.max_ttft_ms, "every gap": settings.max_gap_ms}
        within = " and ".join(f"{name} within {ms:g} ms" for name, ms in limits.items() if ms)
        share = f"{summary.good:,} of {summary.completed + summary.failed:,}"
        yield "goodput", f"{summary.goodput_per_s:,.3f} requests/s: {share} had {within}"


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
