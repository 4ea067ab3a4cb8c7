"""Builds the arguments of each program from a pass's spans, on the host.

Every column has `rows` entries. Those beyond the spans are padding: they take their state from the
scratch index, and write only to that and to the scratch page.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from stage.api import PAGE_TOKENS
from stage.devices.base import Call, Column
from stage.kernels import noise
from stage.kernels.base import NO_TOKEN, AttentionSpan
from stage.runner.programs import Programs
from stage.sampling import penalties
from stage.scheduler.batch import Span

_NO_ATTENTION = np.zeros(0, np.int32)
_WORST_CASE_LOGPROBS = 20


@dataclass(frozen=True)
class InputBuilder:
    programs: Programs

    def prelude(self, spans: list[Span], rows: int) -> Call:
        known = (span.sequence.tokens[span.start : span.stop] or [NO_TOKEN] for span in spans)
        columns = self._state_indices(spans, rows), _column(chain.from_iterable(known), rows)
        first_layers = repeat(0) if self.programs.layers.prelude else None
        return Call(self.programs.prelude, self._attn_metadata(spans, first_layers, rows), columns)

    def loop(self, spans: list[Span], rows: int) -> Call:
        first_layers = (self.programs.layers.loop_start(span.depth) for span in spans)
        attn_metadata = self._attn_metadata(spans, first_layers, rows)
        return Call(self.programs.loop, attn_metadata, [self._state_indices(spans, rows)])

    def copy_kv(self, spans: list[Span], rows: int) -> Call:
        copies = np.zeros((rows, 4), np.int32)
        copies[:, 0] = self.programs.buffers.kv.scratch_page
        for copy, (span, position) in zip(copies, _positions(spans), strict=False):
            page, token = divmod(position, PAGE_TOKENS)
            first = self.programs.layers.loop_start(span.skipped.start - 1)
            copy[:] = span.sequence.page_table[page], token, first, len(span.skipped)
        return Call(self.programs.copy_kv, _NO_ATTENTION, [copies])

    def sample(self, spans: list[Span], rows: int) -> Call:
        """Build the call that samples the token after each row."""
        buffers, program = self.programs.buffers, self.programs.sample
        chosen = [(span.sequence, at + 1) for span, at in _positions(spans)]
        params = [sequence.request.params for sequence, _ in chosen]
        keys = (
            noise.key(each.seed, at) if each.temperature else 0
            for each, (_, at) in zip(params, chosen, strict=True)
        )
        columns = [
            self._state_indices(spans, rows),
            _column((buffers.state_index(*each) for each in chosen), rows, buffers.scratch_index),
            _column((each.temperature for each in params), rows, dtype=np.float32),
            _column((each.top_k for each in params), rows),
            _column((each.top_p for each in params), rows, dtype=np.float32),
            _column((each.min_p for each in params), rows, dtype=np.float32),
            _column(keys, rows),
        ]
        if any(map(penalties.has_penalties, params)):
            vocab = self.programs.model.config.vocab_size
            columns += penalties.build_columns(chosen, buffers.state_index, vocab)
        if num_logprobs := max((each.logprobs or 0 for each in params), default=0):
            program = partial(program, num_logprobs=num_logprobs)
        return Call(program, self._coda_metadata(spans, rows), columns)

    def write_coda_kv(self, spans: list[Span], rows: int) -> Call:
        attn_metadata = self._coda_metadata(spans, rows)
        return Call(self.programs.write_coda_kv, attn_metadata, [self._state_indices(spans, rows)])

    def score_prompt(self, spans: list[Span], rows: int) -> Call:
        """Build the call that completes chunks and computes the log-probs of their tokens."""
        scored, tokens, first = list[int](), list[int](), 0
        for span in spans:
            following = scored_tokens(span)
            scored += range(first, first + len(following))
            tokens += following
            first += span.stop - span.start
        wanted = max(span.sequence.request.params.prompt_logprobs or 0 for span in spans)
        columns = self._state_indices(spans, rows), np.array(scored), np.array(tokens)
        program = partial(self.programs.score_prompt, num_logprobs=wanted)
        return Call(program, self._coda_metadata(spans, rows), columns)

    def worst_case_calls(self, sampled: int, rows: int) -> Iterator[Call]:
        """Yield, with padding as input, the uncaptured calls that take the most memory."""
        _, attn_metadata, columns = self.sample([], sampled)
        program = partial(self.programs.sample, num_logprobs=_WORST_CASE_LOGPROBS)
        yield Call(program, attn_metadata, [*columns, *penalties.WARM_UP_COLUMNS])
        _, attn_metadata, columns = self.write_coda_kv([], rows)
        program = partial(self.programs.score_prompt, num_logprobs=_WORST_CASE_LOGPROBS)
        yield Call(program, attn_metadata, [*columns, np.arange(rows), np.zeros(rows, np.int64)])

    def _state_indices(self, spans: list[Span], rows: int) -> Column:
        indices = chain.from_iterable(map(self.programs.buffers.state_indices, spans))
        return _column(indices, rows, self.programs.buffers.scratch_index)

    def _coda_metadata(self, spans: list[Span], rows: int) -> Column:
        layers = self.programs.layers
        return self._attn_metadata(spans, repeat(layers.coda_start) if layers.coda else None, rows)

    def _attn_metadata(self, spans: list[Span], layers: Iterable[int] | None, rows: int) -> Column:
        """Describe spans by their first KV `layers`, which is None for a pass with no attention."""
        if layers is None:
            return _NO_ATTENTION
        attn_spans = [
            AttentionSpan(span.start, span.stop, layer, span.sequence.page_table)
            for span, layer in zip(spans, layers, strict=False)
        ]
        kernels, kv = self.programs.model.kernels, self.programs.buffers.kv
        return kernels.build_attn_metadata(kv, attn_spans, rows)


def scored_tokens(span: Span) -> tuple[int, ...]:
    """Return the prompt token after each row, if the request asks for prompt log-probs."""
    prompt = span.sequence.request.prompt
    return prompt[span.start + 1 : span.stop + 1] if span.sequence.needs_prompt_logprobs else ()


def _positions(spans: list[Span]) -> Iterator[tuple[Span, int]]:
    return ((span, at) for span in spans for at in range(span.start, span.stop))


def _column(values: Iterable[float], rows: int, padding: int = 0, dtype: Any = np.int64) -> Column:
    return np.fromiter(chain(values, repeat(padding)), dtype, rows)
