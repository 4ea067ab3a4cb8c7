"""OpenTelemetry's spans for each request, under vLLM's names. They hold no text.

They are made once a request has ended, and a thread sends them from a queue of bounded length.
"""

import gc
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.dispatch.generation import Generation
from router.protocols.input_processor import ParsedRequest
from stage.api import FinishReason, SetupError

log = logging.getLogger(__name__)

_FAILURE_INTERVAL_S = 30
_PROTOCOLS = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
_FLUSH_S = 2  # at the end, which a collector that is down must not hold up

_ChildSpan = tuple[str, float, float, dict[str, Any]]  # its name, start, end and attributes


class _Failures(logging.Handler):
    """The exporter complains of every try that fails. This acts on few of those complaints."""

    _next_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + _FAILURE_INTERVAL_S
            log.warning("spans are not reaching the collector: %s", record.getMessage())
            gc.collect()  # each failure leaves its spans in a cycle, and a router collects rarely


class Tracer:
    def __init__(self, endpoint: str, model: str) -> None:
        theirs = logging.getLogger("opentelemetry")
        theirs.propagate, theirs.handlers = False, [_Failures(logging.WARNING)]
        resource = Resource({"service.name": "pdloop"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer, self._model = self._provider.get_tracer("pdloop"), model

    def record(self, headers: Mapping[str, str], parsed: ParsedRequest) -> None:
        """Make a request's spans. If it has several choices, the times are those of the first."""
        first, now = parsed.generations[0], time.monotonic()
        offset = time.time() - now

        def nanoseconds(at: float) -> int:
            return int((at + offset) * 1e9)

        parent = TraceContextTextMapPropagator().extract(headers)
        attributes, began = self._attributes(parsed, now), nanoseconds(first.timeline.arrived)
        root = self._tracer.start_span(
            "llm_request", parent, SpanKind.SERVER, attributes, start_time=began
        )
        if any(each.finish_reason is FinishReason.ERROR for each in parsed.generations):
            root.set_status(StatusCode.ERROR)
        context = set_span_in_context(root)
        for name, start, end, own in (
            _child_spans(first, now, offset) if root.is_recording() else ()
        ):
            span = self._tracer.start_span(
                name, context, attributes=own, start_time=nanoseconds(start)
            )
            span.end(nanoseconds(end))
        root.end(nanoseconds(now))

    def close(self) -> None:
        (flushing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        flushing.join(_FLUSH_S)

    def _attributes(self, parsed: ParsedRequest, now: float) -> dict[str, Any]:
        choices, first = parsed.generations, parsed.generations[0]
        params, timeline = first.request.params, first.timeline
        named = {
            "request.id": parsed.id,
            "request.max_tokens": params.max_tokens,
            "request.temperature": params.temperature,
            "request.top_p": params.top_p,
            "request.n": len(choices) // len(parsed.leaders),
            "response.model": first.adapter_name or self._model,
            "response.finish_reasons": [str(each.finish_reason or "abort") for each in choices],
            "usage.prompt_tokens": parsed.prompt_tokens,
            "usage.completion_tokens": parsed.completion_tokens,
            "usage.num_sequences": len(choices),
            "latency.e2e": now - timeline.arrived,
        }
        if timeline.first_token:
            named |= {
                "latency.time_in_queue": timeline.started - timeline.arrived,
                "latency.time_to_first_token": timeline.first_token - timeline.arrived,
                "latency.time_in_model_prefill": timeline.first_token - timeline.started,
                "latency.time_in_model_decode": timeline.last_token - timeline.first_token,
                "latency.time_in_model_inference": timeline.last_token - timeline.started,
            }
        ours = {"pdloop.request_id": first.request.log_id, "pdloop.tenant": first.tenant}
        return {f"gen_ai.{name}": value for name, value in named.items()} | ours


def _child_spans(generation: Generation, now: float, offset: float) -> Iterator[_ChildSpan]:
    times, stats, pair = generation.timeline, generation.prefill_stats, generation.pair
    yield "queue", times.arrived, times.started or now, {}
    for each in generation.interruptions:
        began = times.arrived + each.after_s
        ended = now if each.stalled_s is None else began + each.stalled_s
        yield "resume", began, ended, {"pdloop.cause": each.cause, "pdloop.outputs": each.outputs}
    if not (times.first_token and pair):
        return
    if any(stats.loaded_tokens):
        start, end = (min(max(at - offset, times.arrived), now) for at in stats.load_times)
        loaded = {f"pdloop.{name}_tokens": n for name, n in stats.loaded_tokens._asdict().items()}
        yield "load", start, end, loaded
    # The prompt's workers are those of the attempt that made the first token.
    made_first = next((each for each in generation.interruptions if each.outputs), None)
    worker = {"pdloop.worker": made_first.prefill if made_first else pair.prefill.id}
    cached = {"pdloop.cached_tokens": stats.cached_tokens}
    yield "prefill", times.started, times.computed, worker | cached
    if times.first_token > times.computed:
        yield "transfer", times.computed, times.first_token, {}
    yield "decode", times.first_token, times.last_token, {"pdloop.worker": pair.decode.id}


def _exporter(endpoint: str) -> SpanExporter:
    protocol = next(filter(None, map(os.getenv, _PROTOCOLS)), "")
    match protocol or ("http/protobuf" if endpoint.endswith("/v1/traces") else "grpc"):
        case "grpc":
            return grpc.OTLPSpanExporter(endpoint.replace("grpc://", "http://"))
        case "http/protobuf":
            return http.OTLPSpanExporter(endpoint)
    raise SetupError(
        f"traces cannot go as {protocol!r}; set {_PROTOCOLS[0]} to grpc or http/protobuf"
    )
