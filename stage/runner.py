"""Runs batches on the device.

What one batch leaves for the next, hidden states and sampled tokens, stays in device buffers. So a
batch can be submitted before the one that it depends on has been read back.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from stage.api import Token
from stage.cache.layout import PageLayout, pages_for, row_of
from stage.kernels import noise
from stage.kernels.base import NO_TOKEN, Draws, KVPool, Ragged
from stage.models.base import Model
from stage.scheduler.batch import Batch, Operation, Span


@dataclass(frozen=True)
class Samples:
    """What a coda chose, one row for each span, still on the device."""

    tokens: Tensor
    logprobs: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor


@dataclass(frozen=True)
class CpuTicket:
    """On the CPU a batch is done by the time that `submit` returns."""

    spans: Sequence[Span]
    samples: Samples | None = None

    def done(self) -> bool:
        return True

    def collect(self) -> list[Token | None]:
        if (samples := self.samples) is None:
            return []
        columns = samples.tokens, samples.logprobs, samples.top_tokens, samples.top_logprobs
        rows = zip(self.spans, *(column.tolist() for column in columns), strict=True)
        return [_token(*row) for row in rows]


class ModelRunner:
    def __init__(
        self, model: Model, layout: PageLayout, pages: int, slots: int, max_model_len: int
    ) -> None:
        self._model = model
        self._pool = KVPool(
            torch.empty(pages, *layout.shape, dtype=model.kernels.dtype),
            model.rotation(max_model_len),
        )
        # A prompt's state lives in its row, whether it was computed here or imported.
        # A generated token's lives in its slot, and the slots follow the rows.
        self._states = torch.empty(pages + slots, model.config.hidden)
        self._first_slot = pages
        self._tokens = torch.zeros(slots, dtype=torch.int64)

    @property
    def buffers(self) -> dict[str, Tensor]:
        """What a hand-off moves, both indexed by page."""
        return {"pages": self._pool.pages, "rows": self._states[: self._first_slot]}

    @torch.inference_mode()
    def submit(self, batch: Batch) -> CpuTicket:
        spans, loops = batch.spans, 0
        homes = _indices(map(self._home, spans))
        state = self._states[homes]
        for operation in batch.operations:
            match operation:
                case Operation.PRELUDE:
                    state = self._model.prelude(self._inputs(spans))
                case Operation.RECURRENT:
                    state = self._loop(state, spans, loops)
                    loops += 1
                case Operation.CODA:
                    return CpuTicket(spans, self._sample(self._model.coda(state), spans))
        self._states[homes] = state[_indices(end - 1 for end in accumulate(map(len, spans)))]
        return CpuTicket(spans)

    def _home(self, span: Span) -> int:
        """Where the state of the span's last token rests between batches."""
        sequence = span.sequence
        if span.stop <= sequence.prompt_len:
            return row_of(sequence.pages, sequence.prompt_len)
        return self._first_slot + span.slot

    def _inputs(self, spans: Sequence[Span]) -> Tensor:
        """A batch embeds either chunks of prompts or the tokens that its slots last sampled."""
        chunks = (span.sequence.request.prompt[span.start : span.stop] for span in spans)
        if tokens := [token for chunk in chunks for token in chunk]:
            return _indices(tokens)
        return self._tokens[_indices(span.slot for span in spans)]

    def _loop(self, state: Tensor, spans: Sequence[Span], loops: int) -> Tensor:
        config = self._model.config
        tables = np.zeros((len(spans), pages_for(max(span.stop for span in spans))), np.int32)
        for table, span in zip(tables, spans, strict=True):
            used = pages_for(span.stop)
            table[:used] = span.sequence.pages[:used]
        ragged = Ragged(
            bounds=_indices(accumulate(map(len, spans), initial=0)),
            starts=_indices(span.start for span in spans),
            planes=_indices((span.depth + loops) * config.layers for span in spans),
            tables=torch.from_numpy(tables),
        )
        attention = self._model.kernels.attention(self._pool, ragged, config.heads)
        return self._model.loop(state, attention)

    def _sample(self, logits: Tensor, spans: Sequence[Span]) -> Samples:
        logits = logits.float()
        params = [span.sequence.request.params for span in spans]
        keys = [noise.key(p.seed, span.stop) for p, span in zip(params, spans, strict=True)]
        draws = Draws(
            temperature=torch.tensor([p.temperature for p in params], dtype=torch.float32),
            top_k=torch.tensor([p.top_k for p in params]),
            top_p=torch.tensor([p.top_p for p in params], dtype=torch.float32),
            keys=torch.tensor(keys),
        )
        tokens, log_totals = self._model.kernels.sample(logits, draws)
        fed_back = tokens.clamp(min=0)  # a failed row runs on until its failure is collected
        self._tokens[_indices(span.slot for span in spans)] = fed_back

        chosen = logits.gather(1, fed_back[:, None])[:, 0]
        top = logits.topk(min(max(p.logprobs or 0 for p in params), logits.shape[1]))
        return Samples(tokens, chosen - log_totals, top.indices, top.values - log_totals[:, None])


def _indices(values: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int32))


def _token(
    span: Span, token: int, logprob: float, top_tokens: list[int], top_logprobs: list[float]
) -> Token | None:
    if token == NO_TOKEN:
        return None
    wanted = span.sequence.request.params.logprobs or 0
    return Token(
        token, span.depth, logprob, tuple(zip(top_tokens, top_logprobs, strict=True))[:wanted]
    )
