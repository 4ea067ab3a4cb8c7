"""Gumbel-max sampling with min-p, top-k and top-p, without sorting the vocabulary.

One program samples one row. A token's *weight* is its probability divided by that of the likeliest
token, and each filter raises the *cutoff*, the smallest weight that is kept.
"""

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels import base, noise
from stage.kernels.gpu.jit import INFINITY, helper, kernel, next_power_of_2

NO_TOKEN = tl.constexpr(base.NO_TOKEN)
SALT, BITS = tl.constexpr(noise.SALT), tl.constexpr(noise.BITS)
FIRST_FACTOR, SECOND_FACTOR = tl.constexpr(noise.FIRST_FACTOR), tl.constexpr(noise.SECOND_FACTOR)

_BLOCK = 8192


def sample(logits: Tensor, metadata: base.SamplingMetadata) -> tuple[Tensor, Tensor]:
    assert logits.is_contiguous()
    rows, vocab = logits.shape
    tokens, lse = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    block = min(_BLOCK, next_power_of_2(vocab))
    _sample[(rows,)](tokens, lse, logits, *metadata, vocab, block, num_warps=16)
    return tokens, lse


@kernel
def _sample(
    tokens: tl.tensor,
    lse: tl.tensor,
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
        top, token = _update_argmax(top, token, _load(row, first, VOCAB, BLOCK), first)
    sums = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        sums += tl.exp(_load(row, first, VOCAB, BLOCK) - top)
    row_lse = top + tl.log(tl.sum(sums, axis=0))
    is_finite = tl.abs(row_lse) < INFINITY

    if is_finite & (temperature > 0):
        cutoff = tl.load(min_ps + index)
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        if (top_k > 0) & (top_k < VOCAB):
            count = top_k.to(tl.float32)
            cutoff = _raise_cutoff(row, top, temperature, cutoff, count, True, VOCAB, BLOCK)
        if top_p < 1:
            mass, _, _ = _count_kept(row, top, temperature, cutoff, False, VOCAB, BLOCK)
            cutoff = _raise_cutoff(row, top, temperature, cutoff, top_p * mass, False, VOCAB, BLOCK)
        token = _gumbel_argmax(row, top, temperature, cutoff, tl.load(keys + index), VOCAB, BLOCK)
    tl.store(tokens + index, tl.where(is_finite, token, NO_TOKEN))
    tl.store(lse + index, row_lse)


@helper
def _load(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = first + tl.arange(0, BLOCK)
    return tl.load(row + token, token < VOCAB, -INFINITY)


@helper
def _weights(logits: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(logits == top, 1, tl.exp((logits - top) / temperature))


@helper
def _update_argmax(
    best: tl.tensor, token: tl.tensor, scores: tl.tensor, first: tl.tensor
) -> tl.tuple:
    """Return the best score so far, and the first token that has it."""
    score, index = tl.max(scores, axis=0, return_indices=True)
    return tl.where(score > best, score, best), tl.where(score > best, first + index, token)


@helper
def _raise_cutoff(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    cutoff: tl.tensor,
    target: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Raise the cutoff as far as the count, or the sum, of the kept weights still reaches `target`.

    Positive floats sort as their bits do, so the bits are bisected. Each bound moves on to the
    nearest weight that a token has, which saves most of the 30 rounds.
    """
    low, high = cutoff, tl.full((), 1, tl.float32)
    while low < high:
        bits = low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1
        middle = (bits >> 1).to(tl.float32, bitcast=True)
        kept, above, below = _count_kept(row, top, temperature, middle, BY_COUNT, VOCAB, BLOCK)
        low, high = tl.where(kept >= target, above, low), tl.where(kept >= target, high, below)
    return low


@helper
def _count_kept(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    cutoff: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return the count or sum that a cutoff keeps, the smallest kept and the largest dropped."""
    kept, below = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    above = tl.full((BLOCK,), 1, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        weights = _weights(_load(row, first, VOCAB, BLOCK), top, temperature)
        is_kept = weights >= cutoff
        kept += is_kept.to(tl.float32) if BY_COUNT else tl.where(is_kept, weights, 0)
        above = tl.minimum(above, tl.where(is_kept, weights, 1))
        below = tl.maximum(below, tl.where(is_kept, 0, weights))
    return tl.sum(kept, axis=0), tl.min(above, axis=0), tl.max(below, axis=0)


@helper
def _gumbel_argmax(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    cutoff: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the argmax of weight / -log(u), which equals that of log(weight) + Gumbel noise."""
    best, token = tl.full((), 0, tl.float32), tl.full((), 0, tl.int32)
    for first in range(0, VOCAB, BLOCK):
        weights = _weights(_load(row, first, VOCAB, BLOCK), top, temperature)
        ids = (first + tl.arange(0, BLOCK)).to(tl.uint32)
        word = _hash_round(_hash_round(ids ^ SALT) ^ key.to(tl.uint32))
        uniform = ((word >> (32 - BITS)).to(tl.float32) + 0.5) * 0.5**BITS
        scores = tl.where(weights >= cutoff, weights / -tl.log(uniform), 0)
        best, token = _update_argmax(best, token, scores, first)
    return token


@helper
def _hash_round(x: tl.tensor) -> tl.tensor:
    """Apply one round of `noise.scramble`. It needs no mask, since uint32 arithmetic wraps."""
    x = (x ^ (x >> 16)) * FIRST_FACTOR
    x = (x ^ (x >> 15)) * SECOND_FACTOR
    return x ^ (x >> 16)
