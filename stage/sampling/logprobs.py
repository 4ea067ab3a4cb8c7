"""Computes the log-probs of tokens.

A result is each row's token and its log-prob. If alternatives are asked for, those follow, and
then their log-probs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stage.api import Token
from stage.devices.base import Outputs
from stage.kernels.base import NO_TOKEN


def score(logits: Tensor, tokens: Tensor, num_logprobs: int) -> Sequence[Tensor]:
    """Compute the log-probs of tokens that are already known."""
    logits = logits.float()
    log_sums = logits.logsumexp(dim=1)
    tokens = tokens.masked_fill(~log_sums.isfinite(), NO_TOKEN)
    return with_logprobs(logits, tokens, log_sums, num_logprobs)


def apply_temperature(logits: Tensor, temperature: Tensor, is_shifted: bool) -> Tensor:
    """A shift changes no probability, and lets nothing overflow however small a temperature is."""
    if is_shifted:
        logits = logits - logits.amax(dim=1, keepdim=True)
    scaled = logits / temperature.where(temperature > 0, 1)[:, None]
    return scaled.clamp(max=torch.finfo(scaled.dtype).max)


def to_tokens(
    results: Outputs, counts: list[int], depths: list[int], num_logprobs: list[int | None]
) -> list[list[Token | None]]:
    """Convert results that have been read back. Each span has `counts` rows of them."""
    spans, first = [], 0
    for count, depth, wanted in zip(counts, depths, num_logprobs, strict=True):
        tokens: list[Token | None] = []
        for row in range(first, first := first + count):
            token = results[0][row]
            top = (
                tuple(zip(results[2][row][:wanted], results[3][row], strict=False))
                if wanted
                else ()
            )
            tokens.append(None if token == NO_TOKEN else Token(token, depth, results[1][row], top))
        spans.append(tokens)
    return spans


def with_logprobs(
    logits: Tensor, tokens: Tensor, log_sums: Tensor, num_logprobs: int
) -> Sequence[Tensor]:
    logprobs = logits.gather(1, tokens.clamp(min=0)[:, None])[:, 0] - log_sums
    if not num_logprobs:
        return tokens, logprobs
    top = logits.topk(min(num_logprobs, logits.shape[1]))
    return tokens, logprobs, top.indices, top.values - log_sums[:, None]
