"""Gumbel-max sampling with min-p, top-k and top-p, without sorting the vocabulary.

One program takes one row. A token's *weight* is its chance divided by that of the likeliest, and
each filter raises the least weight that is kept.
"""

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels import base, noise
from stage.kernels.gpu.jit import INFINITY, helper, kernel, power_of_two

NO_TOKEN = tl.constexpr(base.NO_TOKEN)
SALT, FIRST_FACTOR, SECOND_FACTOR, BITS = map(
    tl.constexpr, (noise.SALT, noise.FIRST_FACTOR, noise.SECOND_FACTOR, noise.BITS)
)

_BLOCK = 8192


def sample(logits: Tensor, metadata: base.SamplingMetadata) -> tuple[Tensor, Tensor]:
    assert logits.is_contiguous()
    rows, vocab = logits.shape
    tokens, log_totals = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    block = min(_BLOCK, power_of_two(vocab))
    _sample[(rows,)](tokens, log_totals, logits, *metadata, vocab, block, num_warps=16)
    return tokens, log_totals


@kernel
def _sample(
    tokens: tl.tensor,
    log_totals: tl.tensor,
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    keys: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, temperature = logits + index.to(tl.int64) * VOCAB, tl.load(temperatures + index)
    top, token = tl.full((), -INFINITY, tl.float32), tl.full((), 0, tl.int32)
    for first in range(0, VOCAB, BLOCK):
        top, token = _lead(top, token, _load(row, first, VOCAB, BLOCK), first)
    sums = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        sums += tl.exp(_load(row, first, VOCAB, BLOCK) - top)
    log_total = top + tl.log(tl.sum(sums, axis=0))
    is_finite = tl.abs(log_total) < INFINITY

    if is_finite & (temperature > 0):
        least, top_k, top_p = (
            tl.load(min_ps + index),
            tl.load(top_ks + index),
            tl.load(top_ps + index),
        )
        if (top_k > 0) & (top_k < VOCAB):
            least = _cut(row, top, temperature, least, top_k.to(tl.float32), True, VOCAB, BLOCK)
        if top_p < 1:
            total, _, _ = _survey(row, top, temperature, least, False, VOCAB, BLOCK)
            least = _cut(row, top, temperature, least, top_p * total, False, VOCAB, BLOCK)
        token = _race(row, top, temperature, least, tl.load(keys + index), VOCAB, BLOCK)
    tl.store(tokens + index, tl.where(is_finite, token, NO_TOKEN))
    tl.store(log_totals + index, log_total)


@helper
def _load(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = first + tl.arange(0, BLOCK)
    return tl.load(row + token, token < VOCAB, -INFINITY)


@helper
def _weigh(logits: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(logits == top, 1, tl.exp((logits - top) / temperature))


@helper
def _lead(best: tl.tensor, token: tl.tensor, scores: tl.tensor, first: tl.tensor) -> tl.tuple:
    """The best score so far, and the first token that has it."""
    score, index = tl.max(scores, axis=0, return_indices=True)
    return tl.where(score > best, score, best), tl.where(score > best, first + index, token)


@helper
def _cut(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    least: tl.tensor,
    enough: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The greatest weight from `least` up that keeps a count, or a weight, of `enough`.

    Positive floats sort as their bits do, so those are bisected. Each bound moves on to the
    nearest weight that a token has, which saves most of the 30 rounds.
    """
    low, high = least, tl.full((), 1, tl.float32)
    while low < high:
        bits = low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1
        middle = (bits >> 1).to(tl.float32, bitcast=True)
        kept, above, below = _survey(row, top, temperature, middle, BY_COUNT, VOCAB, BLOCK)
        low, high = tl.where(kept >= enough, above, low), tl.where(kept >= enough, high, below)
    return low


@helper
def _survey(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    cut: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """How much a cut keeps, the least weight that it keeps, and the greatest that it drops."""
    kept, below = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    above = tl.full((BLOCK,), 1, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        weights = _weigh(_load(row, first, VOCAB, BLOCK), top, temperature)
        stays = weights >= cut
        kept += stays.to(tl.float32) if BY_COUNT else tl.where(stays, weights, 0)
        above = tl.minimum(above, tl.where(stays, weights, 1))
        below = tl.maximum(below, tl.where(stays, 0, weights))
    return tl.sum(kept, axis=0), tl.min(above, axis=0), tl.max(below, axis=0)


@helper
def _race(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    least: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The argmax of weight / -log(u), which is that of log(weight) + Gumbel noise."""
    best, token = tl.full((), 0, tl.float32), tl.full((), 0, tl.int32)
    for first in range(0, VOCAB, BLOCK):
        weights = _weigh(_load(row, first, VOCAB, BLOCK), top, temperature)
        word = _mix(_mix((first + tl.arange(0, BLOCK)).to(tl.uint32) ^ SALT) ^ key.to(tl.uint32))
        uniform = ((word >> (32 - BITS)).to(tl.float32) + 0.5) * 0.5**BITS
        scores = tl.where(weights >= least, weights / -tl.log(uniform), 0)
        best, token = _lead(best, token, scores, first)
    return token


@helper
def _mix(x: tl.tensor) -> tl.tensor:
    """One round of `noise.scramble`, in arithmetic that wraps by itself."""
    x = (x ^ (x >> 16)) * FIRST_FACTOR
    x = (x ^ (x >> 15)) * SECOND_FACTOR
    return x ^ (x >> 16)
