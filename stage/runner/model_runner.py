"""Runs batches on a device's queue, and reads their results."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, islice

import torch

from stage.devices.base import Call, Mark, Outputs, Queue
from stage.runner.input_builder import Calls, scored_tokens
from stage.runner.programs import Programs
from stage.sampling import sampler
from stage.scheduler.batch import Batch, Operation, Pass, Purpose, Result, Span

Reading = Callable[[], Result]  # of a pass, once the device has run it


@dataclass(frozen=True)
class QueuedBatch:
    mark: Mark
    readings: list[Reading]

    def done(self) -> bool:
        return self.mark.done()

    def collect(self) -> list[Result]:
        self.mark.wait()
        return [read() for read in self.readings]


class ModelRunner:
    def __init__(self, programs: Programs, queue: Queue) -> None:
        self._calls = Calls(programs)
        self._layers = programs.layers
        self._queue = queue

    @torch.inference_mode()
    def prepare(self, most_sampled: int, only_largest: bool = False) -> None:
        """Every operation in every bucket. The largest is first, so the rest reuse its memory."""
        calls, queue = self._calls, self._queue
        if not queue.buckets:
            return
        sampled = queue.padded(min(most_sampled, queue.buckets[-1]))
        makers = {calls.loop: queue.buckets[-1], calls.prelude: queue.buckets[-1]}
        makers[calls.sample] = sampled
        if self._layers.coda:
            makers[calls.complete] = queue.buckets[-1]
        if self._layers.planes > 1:
            makers[calls.repeat] = queue.buckets[-1]
        for rows in reversed(queue.buckets):
            for make, most in makers.items():
                if rows == most or (rows < most and not only_largest):
                    queue.prepare(make([], rows))
        for call in calls.rarest(sampled, queue.buckets[-1]):
            queue.run(call)
        queue.mark().wait()

    @torch.inference_mode()
    def submit(self, batch: Batch) -> QueuedBatch:
        readings = [self._run(each) for each in batch.passes]
        return QueuedBatch(self._queue.mark(), readings)

    def _run(self, current: Pass) -> Reading:
        spans = current.spans
        match current.operation, current.purpose:
            case Operation.PRELUDE, _:
                reading = self._prelude(spans)
            case Operation.RECURRENT, _:
                reading = self._loop(spans)
            case Operation.CODA, Purpose.CHUNK:
                reading = self._complete_chunks(spans)
            case _:
                reading = self._sample(spans)
        if self._layers.planes > 1 and (left := [span for span in spans if span.skipped]):
            self._call(self._calls.repeat, left)
        return reading

    def _prelude(self, spans: list[Span]) -> Reading:
        self._call(self._calls.prelude, spans)
        return Result

    def _loop(self, spans: list[Span]) -> Reading:
        outputs = self._call(self._calls.loop, spans)
        firsts = accumulate(map(_rows, spans), initial=0)
        gated = [row for row, span in zip(firsts, spans, strict=False) if span.gate]
        return lambda: Result(gates=[outputs[0][row] for row in gated])

    def _sample(self, spans: list[Span]) -> Reading:
        outputs = self._call(self._calls.sample, spans)
        wanted = [span.sequence.request.params.logprobs for span in spans]
        return lambda: _read(outputs, spans, list(map(_rows, spans)), wanted)

    def _complete_chunks(self, spans: list[Span]) -> Reading:
        counts, outputs = [len(scored_tokens(span)) for span in spans], Outputs()
        if any(counts):
            outputs = self._call(self._calls.score, spans)
        elif self._layers.coda:
            self._call(self._calls.complete, spans)
        wanted = [span.sequence.request.params.prompt_logprobs for span in spans]
        return lambda: _read(outputs, spans, counts, wanted)

    def _call(self, make: Callable[[list[Span], int], Call], spans: list[Span]) -> Outputs:
        return self._queue.run(make(spans, self._queue.padded(sum(map(_rows, spans)))))


def _rows(span: Span) -> int:
    return span.stop - span.start


def _read(
    outputs: Outputs, spans: list[Span], counts: list[int], alternatives: list[int | None]
) -> Result:
    rows = zip(*outputs, strict=True)
    return Result(
        tokens=[
            [sampler.read(span.depth, wanted or 0, *row) for row in islice(rows, count)]
            for span, count, wanted in zip(spans, counts, alternatives, strict=True)
        ]
    )
