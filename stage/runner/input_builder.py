"""Builds the arguments of each program from a pass's spans, on the host.

Every column has an entry for each row. Rows beyond the spans are padding: they take their state
from the scratch index, and write only to that and to the scratch page.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stage.api import MAX_LOGPROBS, PAGE_TOKENS
from stage.cache.page_tables import NO_PAGE, TableUpdate
from stage.devices.base import NO_ATTENTION, Call, Column, Table, Write
from stage.kernels.base import NO_TOKEN
from stage.kernels.states import describe_states
from stage.runner import frame_inputs
from stage.runner.programs import IN_OWN_ROW, IN_ROW_BEFORE, Programs, Results
from stage.sampling.state import SamplingState, is_final
from stage.scheduler.batch import Span

_UNREAD = (NO_TOKEN,)  # a token that is still on the device


class Rows(NamedTuple):
    """The rows of one call."""

    spans: list[Span]
    padded: int
    is_decode: bool  # every span is one generated token, so that none attends to another


class InputBuilder:
    def __init__(self, programs: Programs, sampling: SamplingState) -> None:
        self._programs, self._sampling = programs, sampling
        self._buffers, self._layers = programs.buffers, programs.layers
        self._coda_start = self._layers.coda_start if self._layers.coda else None

    def write(self, write: Write) -> Call:
        options = {"table": write.table, "slot": write.slot}
        return Call(self._programs.write, NO_ATTENTION, (write.indices, write.values), options)

    def write_page_tables(self, updates: Mapping[int, list[TableUpdate]]) -> Call:
        """Build the call that updates these slots' tables. A later update of an entry wins."""
        kv, pages = self._buffers.kv, dict[int, int]()
        for slot, own in updates.items():
            for group, first_entry, new in own:
                pages.update(enumerate(new, self._buffers.table_start(group, slot) + first_entry))
        values = np.array([*pages.values()], np.int32)
        values[values == NO_PAGE] = kv.zero_page
        return self.write(Write(Table.PAGE_TABLES, np.array([*pages]), values))

    def prelude(self, rows: Rows) -> Call:
        known = list[int]()
        for span in rows.spans:
            tokens = span.sequence.tokens
            known += tokens[span.start : span.stop] if span.start < len(tokens) else _UNREAD
            if span.offset is None and span.stop - span.start > 1:
                known += span.sequence.drafts
        columns = [_column(known, rows)]
        return self._call(
            self._programs.prelude, rows, 0 if self._layers.prelude else None, columns
        )

    def loop(self, rows: Rows) -> Call:
        depths = [span.depth for span in rows.spans]
        starts = {depth: self._layers.loop_start(depth) for depth in set(depths)}
        planes = [starts[depth] for depth in depths]
        columns = list[Column]()
        if self._buffers.kv.states:
            spans = [(s.start, s.stop, s.sequence.slot, s.blocks) for s in rows.spans]
            columns.append(describe_states(spans, rows.padded))
        if self._buffers.rope_starts is not None:
            columns.append(np.array([any(s.sequence.is_short for s in rows.spans)], np.int64))
        return self._call(self._programs.loop, rows, planes, [*columns, *self._positions(rows)])

    def copy_kv(self, rows: Rows, group: int = 0) -> Call:
        copies = np.zeros((rows.padded, 4), np.int32)
        copies[:, 0] = self._buffers.kv.scratch_page
        for copy, (span, position) in zip(copies, _positions(rows.spans), strict=False):
            entry, token = divmod(position, PAGE_TOKENS)
            first = self._layers.loop_start(span.skipped.start - 1)
            copy[:] = span.sequence.page_tables[entry, group], token, first, len(span.skipped)
        return Call(self._programs.copy_kv, NO_ATTENTION, [copies])

    def draft_layer(self, rows: Rows, is_draft: bool = False) -> Call:
        """Build the call that runs the draft layer, as a part of every coda.

        A chunk's first row finds the hidden state before it in a page, and so does a page's first
        token. So that is where a chunk's last row and a page's last token leave theirs.
        """
        buffers, kv = self._buffers, self._buffers.kv
        known, sources, pages, following = (list[int]() for _ in range(4))
        for span in rows.spans:
            sequence, start, stop = span.sequence, span.start, span.stop
            is_chunk = span.offset is not None
            table, read = sequence.page_tables.by_group[0], sequence.tokens[start:stop]
            known += *read, *_UNREAD * (stop - start - len(read))
            before = table[(start - 1) // PAGE_TOKENS] if start else kv.zero_page
            sources.append(before if is_chunk or not start % PAGE_TOKENS else IN_OWN_ROW)
            sources += [IN_ROW_BEFORE] * (stop - start - 1)
            for after in range(start + 1, stop + 1):
                is_kept = not after % PAGE_TOKENS or (is_chunk and after == stop)
                pages.append(table[(after - 1) // PAGE_TOKENS] if is_kept else kv.scratch_page)
                successor = buffers.ring_indices(sequence.slot, after)
                following.append(buffers.scratch_index if is_chunk and after < stop else successor)
        paddings = 0, kv.zero_page, kv.scratch_page, buffers.scratch_index
        pairs = zip((known, sources, pages, following), paddings, strict=True)
        columns = [_column(values, rows, padding) for values, padding in pairs]
        program, plane = self._programs.draft_layer, self._layers.draft_start
        return self._call(
            program, rows, plane, [*columns, *self._positions(rows)], is_draft=is_draft
        )

    def sample(self, rows: Rows, is_draft: bool = False, alternatives: bool = False) -> Call:
        """Build the call that samples the token after each row.

        The rows of a span after its first are drafts. A draft's own penalties leave out the drafts
        before it, which can cost an acceptance but cannot change an output.
        """
        buffers, slots, positions, drafts, final = self._buffers, [], [], [], []
        for span in rows.spans:
            for draft in range(span.stop - span.start):
                slots.append(span.sequence.slot)
                positions.append(span.start + draft + 1)
                drafts.append(draft)
                final.append(is_final(span, is_draft))
        at = _column(slots, rows, buffers.kv.scratch_slot), _column(positions, rows)
        following = buffers.ring_indices(*at)
        following[len(slots) :] = buffers.scratch_index
        sampling = self._sampling.columns(*at, _column(final, rows))
        columns = [following, *sampling, _column(drafts, rows)]
        options = {"num_logprobs": MAX_LOGPROBS if alternatives else 0}
        return self._call(self._programs.sample, rows, self._coda_start, columns, **options)

    def write_coda_kv(self, rows: Rows) -> Call:
        return self._call(self._programs.write_coda_kv, rows, self._coda_start)

    def score_prompt(self, rows: Rows) -> Call:
        """Build the call that completes chunks and computes the log-probs of their tokens."""
        scored, tokens, first = list[int](), list[int](), 0
        for span in rows.spans:
            following = scored_tokens(span)
            scored += range(first, first + len(following))
            tokens += following
            first += span.stop - span.start
        wanted = max(span.sequence.request.params.prompt_logprobs or 0 for span in rows.spans)
        return self._score(rows, [np.array(scored), np.array(tokens)], wanted)

    def worst_case_score(self, rows: Rows) -> Call:
        """Build, on padding, the call without a graph that takes the most memory."""
        columns = np.arange(rows.padded), np.zeros(rows.padded, np.int64)
        return self._score(rows, columns, MAX_LOGPROBS)

    def _positions(self, rows: Rows) -> list[Column]:
        has_axes = self._buffers.kv.rotates_by_row
        return [frame_inputs.positions(rows.spans, rows.padded)] if has_axes else []

    def _score(self, rows: Rows, columns: Sequence[Column], num_logprobs: int) -> Call:
        program = self._programs.score_prompt
        return self._call(program, rows, self._coda_start, columns, num_logprobs=num_logprobs)

    def _call(
        self,
        program: Callable[..., Results],
        rows: Rows,
        planes: list[int] | int | None,
        columns: Sequence[Column] = (),
        **options: int,
    ) -> Call:
        """Put the state indices before the columns. `planes` is None if nothing attends."""
        buffers, attn_metadata = self._buffers, NO_ATTENTION
        if planes is not None:
            fields: list[int] = []
            for span in rows.spans:
                fields += span.start, span.stop, 0, span.sequence.slot
            spans = np.array(fields, np.int32).reshape(-1, 4)
            spans[:, 2], options["is_decode"] = planes, rows.is_decode
            if buffers.kv.has_reach and not rows.is_decode:
                frames = map(frame_inputs.frame_of, rows.spans)
                reach = np.array([frame.stop if frame else 0 for frame in frames], np.int32)
                spans = np.column_stack([spans, reach])
            attn_metadata = self._programs.model.kernels.build_attn_metadata(
                buffers.kv, spans, rows.padded, rows.is_decode
            )
        state_indices = _column(buffers.state_indices(rows.spans), rows, buffers.scratch_index)
        return Call(program, attn_metadata, [state_indices, *columns], options)


def scored_tokens(span: Span) -> tuple[int, ...]:
    """Return the prompt token after each row, if the request asks for prompt log-probs."""
    prompt = span.sequence.request.prompt
    return prompt[span.start + 1 : span.stop + 1] if span.sequence.needs_prompt_logprobs else ()


def _positions(spans: list[Span]) -> Iterator[tuple[Span, int]]:
    return ((span, at) for span in spans for at in range(span.start, span.stop))


def _column(values: Sequence[int], rows: Rows, padding: int = 0) -> Column:
    return np.array([*values, *[padding] * (rows.padded - len(values))], np.int64)
