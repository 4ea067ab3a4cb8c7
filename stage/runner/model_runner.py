"""Captures graphs, runs batches on a device's stream, and reads their results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from stage.api import Frame
from stage.devices.base import NO_ATTENTION, Call, Event, Outputs, Stream
from stage.runner import frame_inputs
from stage.runner.adapter_bank import AdapterBank
from stage.runner.frames import piece_tokens
from stage.runner.input_builder import InputBuilder, Rows, scored_tokens
from stage.runner.programs import Programs
from stage.sampling import logprobs
from stage.sampling.state import SamplingState
from stage.scheduler.batch import Batch, CodaPurpose, Operation, Pass, PassResult, Span

Builder = Callable[[Rows], Call]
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
        self._groups = range(len(programs.buffers.kv.page_tables))
        self._sampling = SamplingState(programs.buffers.sampling)
        self._inputs = InputBuilder(programs, self._sampling)
        self._programs, self._layers = programs, programs.layers
        self._stream = stream
        self._filled: dict[int, int] = {}  # the adapter in each slot
        self._entries: list[int] = []  # of the rows' adapters, as the device has them

    @torch.inference_mode()
    def capture_graphs(self, max_seqs: int, max_drafts: int, only_largest: bool = False) -> None:
        """Capture each program in each bucket, largest first, so the rest reuse its memory."""
        stream = self._stream
        if not stream.buckets:
            return
        for rows in reversed(stream.buckets):
            for build, is_decode, max_rows in self._graphed(max_seqs, max_drafts):
                largest = stream.padded(min(max_rows, stream.buckets[-1]))
                if rows == largest or (rows < largest and not only_largest):
                    stream.capture(build(Rows([], rows, is_decode)))
        stream.run(self._inputs.worst_case_score(Rows([], stream.buckets[-1], is_decode=False)))
        self.try_tower(stream.buckets[-1])
        stream.record_event().synchronize()

    @torch.inference_mode()
    def try_tower(self, max_rows: int) -> None:
        """Take each kind of the tower's steps, if there is one, on a piece of so many rows."""
        if not (config := self._programs.model.config.tower):
            return
        frame = Frame(b"", 0, 1, piece_tokens(config, max_rows))
        pixels, tokens = bytes(3 * frame.length * config.vision.token_side**2), range(frame.length)
        for step in sorted({0, 1, *(layer + 1 for layer in config.deepstack), config.layers}):
            self._stream.run(frame_inputs.encode(self._programs, frame, pixels, step, tokens))
        self._stream.record_event().synchronize()

    def _graphed(self, max_seqs: int, max_drafts: int) -> Iterator[tuple[Builder, bool, int]]:
        """Yield each kind of call that gets graphs: its builder, `is_decode` and its most rows."""
        inputs, layers, any_rows = self._inputs, self._layers, self._stream.buckets[-1]
        yield inputs.loop, False, any_rows
        yield inputs.loop, True, max_seqs
        yield inputs.prelude, False, any_rows
        if layers.prelude:
            yield inputs.prelude, True, max_seqs
        for alternatives in (True, False):
            sample = partial(inputs.sample, alternatives=alternatives)
            yield sample, True, max_seqs
            if max_drafts:
                yield sample, False, max_seqs * (max_drafts + 1)
        if layers.coda:
            yield inputs.write_coda_kv, False, any_rows
        if layers.draft:
            yield inputs.draft_layer, False, any_rows
            for is_draft in (False, True):
                yield partial(inputs.draft_layer, is_draft=is_draft), True, max_seqs
        if layers.planes > 1:
            yield inputs.copy_kv, False, any_rows

    @torch.inference_mode()
    def submit(self, batch: Batch) -> SubmittedBatch:
        if batch.table_updates:
            self._stream.run(self._inputs.write_page_tables(batch.table_updates))
        readers = [self._run(each) for each in batch.passes]
        return SubmittedBatch(self._stream.record_event(), readers)

    def _run(self, current: Pass) -> ResultReader:
        spans, is_draft = current.spans, current.purpose is CodaPurpose.DRAFT
        if self._layers.draft and current.operation is Operation.CODA:
            self._call(partial(self._inputs.draft_layer, is_draft=is_draft), spans)
        match current.operation, current.purpose:
            case Operation.ENCODE, _:
                reader = self._encode(current)
            case Operation.PRELUDE, _:
                reader = self._prelude(spans)
            case Operation.RECURRENT, _:
                reader = self._loop(spans)
            case Operation.CODA, CodaPurpose.CHUNK:
                reader = self._complete_chunks(spans)
            case _:
                reader = self._sample(spans, is_draft)
        if self._layers.planes > 1 and (left := [span for span in spans if span.skipped]):
            for group in self._groups:
                self._call(partial(self._inputs.copy_kv, group=group), left)
        return reader

    def _encode(self, current: Pass) -> ResultReader:
        assert current.piece is not None
        (span,), (frame, pixels, _) = current.spans, current.piece
        tokens = range(span.start, span.stop)
        self._stream.run(frame_inputs.encode(self._programs, frame, pixels, span.depth, tokens))
        return PassResult

    def _prelude(self, spans: list[Span]) -> ResultReader:
        self._call(self._inputs.prelude, spans)
        return PassResult

    def _loop(self, spans: list[Span]) -> ResultReader:
        """A call has one table for RoPE, so LongRoPE's short and long sequences each get a call."""
        short = [span for span in spans if span.sequence.is_short]
        groups = [short, [s for s in spans if not s.sequence.is_short]] if short else [spans]
        places: dict[int, tuple[Outputs, int]] = {}  # of each gate, by the identity of its span
        for group in filter(None, groups):
            outputs = self._loop_with_frame(group)
            if any(span.gate for span in group):
                firsts = accumulate(map(_rows, group), initial=0)
                places |= {id(s): (outputs, row) for row, s in zip(firsts, group, strict=False)}
        gated = [places[id(span)] for span in spans if span.gate] if places else []
        return lambda: PassResult(gates=[outputs[0][row] for outputs, row in gated])

    def _loop_with_frame(self, spans: list[Span]) -> Outputs:
        programs = self._programs
        placed = list(frame_inputs.placements(programs, spans)) if programs.model.tower else []
        for call in placed:
            self._stream.run(call)
        outputs = self._call(self._inputs.loop, spans)
        for call in placed if programs.model.deepstack else ():
            self._stream.run(call._replace(program=programs.clear_deepstack))
        return outputs

    def _sample(self, spans: list[Span], is_draft: bool) -> ResultReader:
        for write in self._sampling.writes(spans, is_draft):
            self._stream.run(self._inputs.write(write))
        wanted = [span.sequence.request.params.logprobs for span in spans]
        build = partial(self._inputs.sample, is_draft=is_draft, alternatives=any(wanted))
        outputs = self._call(build, spans)
        return lambda: _read(outputs, spans, list(map(_rows, spans)), wanted)

    def _complete_chunks(self, spans: list[Span]) -> ResultReader:
        counts, outputs = [len(scored_tokens(span)) for span in spans], Outputs()
        if any(counts):
            outputs = self._call(self._inputs.score_prompt, spans)
        elif self._layers.coda:
            self._call(self._inputs.write_coda_kv, spans)
        wanted = [span.sequence.request.params.prompt_logprobs for span in spans]
        return lambda: _read(outputs, spans, counts, wanted)

    def _call(self, build: Builder, spans: list[Span]) -> Outputs:
        is_decode = _is_decode(spans)
        rows = self._stream.padded(len(spans) if is_decode else sum(map(_rows, spans)))
        if self._programs.adapters:
            self._choose_adapters(self._programs.adapters, spans)
        return self._stream.run(build(Rows(spans, rows, is_decode)))

    def _choose_adapters(self, bank: AdapterBank, spans: list[Span]) -> None:
        """Tell the device what has changed of the rows' adapters. Between steps, little does."""
        programs, entries = self._programs, list[int]()
        for span in spans:
            slot, adapter = span.sequence.adapter_slot, span.sequence.request.namespace.adapter
            if slot is not None and self._filled.get(slot) != adapter:
                self._filled[slot], options = adapter, {"slot": slot, "adapter": adapter}
                self._stream.run(Call(programs.fill_adapter, NO_ATTENTION, (), options))
            entries += [bank.entry(slot)] * (span.stop - span.start)
        if entries != self._entries[: len(entries)]:
            self._entries[: len(entries)] = entries
            column = np.array(entries, np.int32)
            self._stream.run(Call(programs.set_adapters, NO_ATTENTION, [column]))


def _is_decode(spans: list[Span]) -> bool:
    return all(span.offset is None and span.stop - span.start == 1 for span in spans)


def _rows(span: Span) -> int:
    return span.stop - span.start


def _read(
    outputs: Outputs, spans: list[Span], counts: list[int], num_logprobs: list[int | None]
) -> PassResult:
    depths = [span.depth for span in spans]
    return PassResult(tokens=logprobs.to_tokens(outputs, counts, depths, num_logprobs))
