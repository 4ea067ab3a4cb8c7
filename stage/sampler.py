"""From logits to tokens with their log-probs."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from stage.api import Token
from stage.kernels import noise
from stage.kernels.base import NO_TOKEN, Draws, Kernels
from stage.scheduler.batch import Span


@dataclass(frozen=True)
class Choices:
    """A token for each row of logits, still on the device."""

    tokens: Tensor
    logprobs: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor

    def read(self, depths: Iterable[int], alternatives: Iterable[int]) -> list[Token | None]:
        columns = self.tokens, self.logprobs, self.top_tokens, self.top_logprobs
        rows = zip(*(column.tolist() for column in columns), depths, alternatives, strict=False)
        return [
            Token(token, depth, logprob, tuple(islice(zip(top, tops, strict=True), wanted)))
            if token != NO_TOKEN
            else None
            for token, logprob, top, tops, depth, wanted in rows
        ]


def sample(kernels: Kernels, logits: Tensor, spans: list[Span]) -> Choices:
    """The token that follows each row of the spans."""
    rows = [(s.sequence.request.params, at + 1) for s in spans for at in range(s.start, s.stop)]
    draws = Draws(
        temperature=_column((params.temperature for params, _ in rows), np.float32),
        top_k=_column((params.top_k for params, _ in rows), np.int64),
        top_p=_column((params.top_p for params, _ in rows), np.float32),
        keys=_column((noise.key(params.seed, position) for params, position in rows), np.int64),
    )
    logits = logits.float()
    tokens, log_totals = kernels.sample(logits, draws)
    return _describe(logits, tokens, log_totals, max(params.logprobs or 0 for params, _ in rows))


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> Choices:
    """How likely each row finds a token that is already known."""
    logits = logits.float()
    log_totals = logits.logsumexp(dim=1)
    return _describe(
        logits, tokens.long().where(log_totals.isfinite(), NO_TOKEN), log_totals, alternatives
    )


def _column(values: Iterable[float], dtype: type) -> Tensor:
    return torch.from_numpy(np.fromiter(values, dtype))


def _describe(logits: Tensor, tokens: Tensor, log_totals: Tensor, alternatives: int) -> Choices:
    logprobs = logits.gather(1, tokens.clamp(min=0)[:, None])[:, 0] - log_totals
    if not alternatives:
        nothing = torch.empty(len(tokens), 0)
        return Choices(tokens, logprobs, nothing, nothing)
    top = logits.topk(min(alternatives, logits.shape[1]))
    return Choices(tokens, logprobs, top.indices, top.values - log_totals[:, None])
