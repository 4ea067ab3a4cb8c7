"""Captures graphs, runs batches on a device's stream, and reads their results."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, islice

import torch

from stage.devices.base import Call, Event, Outputs, Stream
from stage.runner.input_builder import InputBuilder, scored_tokens
from stage.runner.programs import Programs
from stage.sampling import sampler
from stage.scheduler.batch import Batch, CodaPurpose, Operation, Pass, PassResult, Span

ResultReader = Callable[[], PassResult]  # to be called once the device has run the pass


@dataclass(frozen=True)
class SubmittedBatch:
    event: Event
    readers: list[ResultReader]

    def done(self) -> bool:
        return self.event.query()

    def collect(self) -> list[PassResult]:
        self.event.synchronize()
        return [read() for read in self.readers]


class ModelRunner:
    def __init__(self, programs: Programs, stream: Stream) -> None:
        self._inputs = InputBuilder(programs)
        self._layers = programs.layers
        self._stream = stream

    @torch.inference_mode()
    def capture_graphs(self, max_sampled: int, only_largest: bool = False) -> None:
        """Capture each program in each bucket, largest first, so the rest reuse its memory."""
        inputs, stream = self._inputs, self._stream
        if not stream.buckets:
            return
        sampled = stream.padded(min(max_sampled, stream.buckets[-1]))
        max_rows = {inputs.loop: stream.buckets[-1], inputs.prelude: stream.buckets[-1]}
        max_rows[inputs.sample] = sampled
        if self._layers.coda:
            max_rows[inputs.write_coda_kv] = stream.buckets[-1]
        if self._layers.planes > 1:
            max_rows[inputs.copy_kv] = stream.buckets[-1]
        for rows in reversed(stream.buckets):
            for build, largest in max_rows.items():
                if rows == largest or (rows < largest and not only_largest):
                    stream.capture(build([], rows))
        for call in inputs.worst_case_calls(sampled, stream.buckets[-1]):
            stream.run(call)
        stream.record_event().synchronize()

    @torch.inference_mode()
    def submit(self, batch: Batch) -> SubmittedBatch:
        readers = [self._run(each) for each in batch.passes]
        return SubmittedBatch(self._stream.record_event(), readers)

    def _run(self, current: Pass) -> ResultReader:
        spans = current.spans
        match current.operation, current.purpose:
            case Operation.PRELUDE, _:
                reader = self._prelude(spans)
            case Operation.RECURRENT, _:
                reader = self._loop(spans)
            case Operation.CODA, CodaPurpose.CHUNK:
                reader = self._complete_chunks(spans)
            case _:
                reader = self._sample(spans)
        if self._layers.planes > 1 and (left := [span for span in spans if span.skipped]):
            self._call(self._inputs.copy_kv, left)
        return reader

    def _prelude(self, spans: list[Span]) -> ResultReader:
        self._call(self._inputs.prelude, spans)
        return PassResult

    def _loop(self, spans: list[Span]) -> ResultReader:
        outputs = self._call(self._inputs.loop, spans)
        firsts = accumulate(map(_rows, spans), initial=0)
        gated = [row for row, span in zip(firsts, spans, strict=False) if span.gate]
        return lambda: PassResult(gates=[outputs[0][row] for row in gated])

    def _sample(self, spans: list[Span]) -> ResultReader:
        outputs = self._call(self._inputs.sample, spans)
        wanted = [span.sequence.request.params.logprobs for span in spans]
        return lambda: _read(outputs, spans, list(map(_rows, spans)), wanted)

    def _complete_chunks(self, spans: list[Span]) -> ResultReader:
        counts, outputs = [len(scored_tokens(span)) for span in spans], Outputs()
        if any(counts):
            outputs = self._call(self._inputs.score_prompt, spans)
        elif self._layers.coda:
            self._call(self._inputs.write_coda_kv, spans)
        wanted = [span.sequence.request.params.prompt_logprobs for span in spans]
        return lambda: _read(outputs, spans, counts, wanted)

    def _call(self, build: Callable[[list[Span], int], Call], spans: list[Span]) -> Outputs:
        return self._stream.run(build(spans, self._stream.padded(sum(map(_rows, spans)))))


def _rows(span: Span) -> int:
    return span.stop - span.start


def _read(
    outputs: Outputs, spans: list[Span], counts: list[int], num_logprobs: list[int | None]
) -> PassResult:
    rows = zip(*outputs, strict=True)
    tokens = [
        [sampler.to_token(span.depth, wanted or 0, *row) for row in islice(rows, count)]
        for span, count, wanted in zip(spans, counts, num_logprobs, strict=True)
    ]
    return PassResult(tokens=tokens)
