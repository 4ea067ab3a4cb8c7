"""Computes the log-probs of tokens, which are those of the model itself, before any penalty.

A result is each row's token and its log-prob. If alternatives are asked for, those follow, and
then their log-probs.
"""

from collections.abc import Sequence
from itertools import islice

from torch import Tensor

from stage.api import Token
from stage.kernels.base import NO_TOKEN


def score(logits: Tensor, tokens: Tensor, num_logprobs: int) -> Sequence[Tensor]:
    """Compute the log-probs of tokens that are already known."""
    logits = logits.float()
    log_sums = logits.logsumexp(dim=1)
    tokens = tokens.masked_fill(~log_sums.isfinite(), NO_TOKEN)
    return with_logprobs(logits, tokens, log_sums, num_logprobs)


def to_token(
    depth: int,
    num_logprobs: int,
    token: int,
    logprob: float,
    top_tokens: Sequence[int] = (),
    top_logprobs: Sequence[float] = (),
) -> Token | None:
    """Convert one row of results that has been read back to the host."""
    top = tuple(islice(zip(top_tokens, top_logprobs, strict=True), num_logprobs))
    return None if token == NO_TOKEN else Token(token, depth, logprob, top)


def with_logprobs(
    logits: Tensor, tokens: Tensor, log_sums: Tensor, num_logprobs: int
) -> Sequence[Tensor]:
    logprobs = logits.gather(1, tokens.clamp(min=0)[:, None])[:, 0] - log_sums
    if not num_logprobs:
        return tokens, logprobs
    top = logits.topk(min(num_logprobs, logits.shape[1]))
    return tokens, logprobs, top.indices, top.values - log_sums[:, None]
