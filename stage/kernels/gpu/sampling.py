"""Penalties and Gumbel-max sampling in one kernel, which reads the vocabulary only a few times.

One program samples one row. A token's *score* is its logit after the penalties, and its *weight* is
its probability divided by that of the likeliest token.

Top-p needs no search for its cutoff. A token is drawn as if there were none, and stands if the
likelier tokens hold less than `top_p` of the mass. If not, the draw is repeated among those alone,
with the same noise. That gives the token that a draw within the nucleus would. Only a caller that
wants to know which tokens are cut pays for the search.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels import base, noise
from stage.kernels.gpu.jit import INFINITY, LaunchContext, helper, kernel, next_power_of_2

NO_TOKEN, NO_SLOT = tl.constexpr(base.NO_TOKEN), tl.constexpr(base.NO_SLOT)
OUTPUT_COUNT, MASK_BITS = tl.constexpr(base.OUTPUT_COUNT), tl.constexpr(base.MASK_BITS)
SALT, BITS = tl.constexpr(noise.SALT), tl.constexpr(noise.BITS)
FIRST_FACTOR, SECOND_FACTOR = tl.constexpr(noise.FIRST_FACTOR), tl.constexpr(noise.SECOND_FACTOR)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


class SamplingTile(NamedTuple):
    tokens: int
    warps: int


TILES = SamplingTile(4096, warps=16), SamplingTile(2048, warps=8)


def operation(vocab: int) -> str:
    return f"sampling from {vocab} tokens"


def sample(
    context: LaunchContext,
    logits: Tensor,
    metadata: base.SamplingMetadata,
    tables: base.SamplingTables,
    kept: Tensor | None,
) -> tuple[Tensor, Tensor]:
    assert logits.is_contiguous()
    rows, vocab = logits.shape
    tile = context.chosen(operation(vocab), TILES)
    block = min(tile.tokens, next_power_of_2(vocab))
    tokens = logits.new_empty(rows, dtype=torch.int64)
    lse, maxima = (logits.new_empty(rows, *size, dtype=torch.float32) for size in ((), (block,)))
    scores = torch.empty_like(logits, dtype=torch.float32) if kept is None else kept
    _sample[(rows,)](
        *(tokens, lse, scores, maxima, logits, metadata, tables, vocab, block),
        MARKS_CUTS=kept is not None,
        num_warps=tile.warps,
    )
    return tokens, lse


@kernel
def _sample(
    tokens: tl.tensor,
    lse: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    logits: tl.tensor,
    metadata: tl.tuple,
    tables: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    MARKS_CUTS: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits, scores, maxima = logits + row * VOCAB, scores + row * VOCAB, maxima + row * BLOCK
    is_drawn = tl.load(metadata.temperature + row) > 0

    highest, sums = tl.full((BLOCK,), LOWEST, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    best, best_ids = tl.full((BLOCK,), -INFINITY, tl.float32), lane
    for first in range(0, VOCAB, BLOCK):
        ids = first + lane
        block = _load(logits, ids, VOCAB).to(tl.float32)
        higher = tl.maximum(highest, block)
        highest, sums = higher, sums * tl.exp(highest - higher) + tl.exp(block - higher)
        block = _penalise(block, ids, row, metadata, tables, VOCAB)
        tl.store(scores + ids, block, ids < tl.where(is_drawn | MARKS_CUTS, VOCAB, 0))
        best, best_ids = tl.where(block > best, block, best), tl.where(block > best, ids, best_ids)
    top_logit = tl.max(highest, axis=0)
    row_lse = top_logit + tl.log(tl.sum(sums * tl.exp(highest - top_logit), axis=0))
    top, token = _first_best(best, best_ids, VOCAB)
    is_finite = (tl.abs(row_lse) < INFINITY) & (tl.abs(top) < INFINITY)

    if is_finite & is_drawn:
        tl.store(maxima + lane, best)
        tl.debug_barrier()  # from here on, threads read what others have stored
        top_k, floor = tl.load(metadata.top_k + row), tl.full((), -INFINITY, tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            # The k-th of the lanes' maxima is a lower bound, and nearly always the answer.
            floor = _cutoff(maxima, top_k, floor, top, None, BLOCK, BLOCK)
            floor = _cutoff(scores, top_k, floor, top, None, VOCAB, BLOCK)
        token, mass = _draw(scores, top, floor, False, row, metadata, VOCAB, BLOCK)
        cutoff, top_p, floor = floor, tl.load(metadata.top_p + row), tl.load(scores + token)
        while (top_p < 1) & (floor < top):
            other, likelier = _draw(scores, top, floor, True, row, metadata, VOCAB, BLOCK)
            stands = likelier < top_p * mass
            token = tl.where(stands, token, other)
            floor = tl.where(stands, top, tl.load(scores + other))
        if MARKS_CUTS:
            temperature = tl.load(metadata.temperature + row)
            if top_p < 1:
                cutoff = _cutoff(scores, top_p * mass, cutoff, top, temperature, VOCAB, BLOCK)
            cutoff = tl.minimum(cutoff, tl.load(scores + token))  # however the sums have rounded
            min_p = tl.load(metadata.min_p + row)
            tl.debug_barrier()
            for first in range(0, VOCAB, BLOCK):
                block = _load(scores, first + lane, VOCAB)
                is_cut = (block < cutoff) | (_weigh(block, top, temperature) < min_p)
                tl.store(scores + first + lane, -INFINITY, is_cut & (first + lane < VOCAB))
    tl.store(tokens + row, tl.where(is_finite, token, NO_TOKEN))
    tl.store(lse + row, row_lse)


@helper
def _load(values: tl.tensor, ids: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return tl.load(values + ids, ids < LENGTH, -INFINITY)


@helper
def _penalise(
    block: tl.tensor,
    ids: tl.tensor,
    row: tl.tensor,
    metadata: tl.tuple,
    tables: tl.tuple,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    slot = tl.load(metadata.penalty_slot + row)
    if slot != NO_SLOT:
        block += tl.load(tables.biases + slot * VOCAB + ids, ids < VOCAB, 0)
        counts = tl.load(tables.counts + slot * VOCAB + ids, ids < VOCAB, 0)
        for draft in range(tl.load(metadata.num_drafts + row)):
            counts += tl.where(ids == tl.load(metadata.input_token + row - draft), OUTPUT_COUNT, 0)
        outputs, repetition = counts // OUTPUT_COUNT, tl.load(metadata.repetition_penalty + row)
        repeated = tl.where(block > 0, block / repetition, block * repetition)
        block = tl.where(counts > 0, repeated, block)
        block -= tl.load(metadata.presence_penalty + row) * (outputs > 0)
        block -= tl.load(metadata.frequency_penalty + row) * outputs
    slot = tl.load(metadata.mask_slot + row)
    if slot != NO_SLOT:
        words = tables.masks + slot * ((VOCAB + MASK_BITS - 1) // MASK_BITS) + ids // MASK_BITS
        bits = tl.load(words, ids < VOCAB, 0) >> (ids % MASK_BITS)
        block = tl.where(bits & 1 == 1, block, -INFINITY)
    return block


@helper
def _first_best(best: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """Return the best of the lanes' values, and the first token that has it."""
    top = tl.max(best, axis=0)
    return top, tl.min(tl.where(best == top, ids, VOCAB - 1), axis=0)


@helper
def _weigh(block: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(block == top, 1, tl.exp((block - top) / temperature))


@helper
def _cutoff(
    values: tl.tensor,
    target: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Find the value down to which the count, or with a temperature the weight, reaches `target`.

    This bisects between `low`, which it tries first, and `top`. A bound moves to the nearest value.
    """
    probe, high = low, top
    while low < high:
        total = tl.full((BLOCK,), 0, tl.float32)
        above = tl.full((BLOCK,), INFINITY, tl.float32)
        below = tl.full((BLOCK,), -INFINITY, tl.float32)
        for first in range(0, LENGTH, BLOCK):
            block = _load(values, first + tl.arange(0, BLOCK), LENGTH)
            share = 1.0 if temperature is None else _weigh(block, top, temperature)
            total += tl.where(block > probe, share, 0)
            above = tl.minimum(above, tl.where(block > probe, block, INFINITY))
            below = tl.maximum(below, tl.where(block > probe, -INFINITY, block))
        is_higher = tl.sum(total, axis=0) >= target
        low = tl.where(is_higher, tl.min(above, axis=0), low)
        high = tl.where(is_higher, high, tl.max(below, axis=0))
        middle = low * 0.5 + high * 0.5
        probe = tl.where(middle < high, tl.maximum(middle, low), low)
    return low


@helper
def _draw(
    scores: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    IS_STRICT: tl.constexpr,
    row: tl.tensor,
    metadata: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Draw among the tokens that pass the floor and min-p. Return the token and all their weight.

    The argmax of weight / -log(u) equals that of log(weight) + Gumbel noise.
    """
    temperature, min_p = tl.load(metadata.temperature + row), tl.load(metadata.min_p + row)
    key, lane = tl.load(metadata.key + row).to(tl.uint32), tl.arange(0, BLOCK)
    mass, best, best_ids = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32), lane
    for first in range(0, VOCAB, BLOCK):
        ids = first + lane
        block = _load(scores, ids, VOCAB)
        weights = _weigh(block, top, temperature)
        passes = block > floor if IS_STRICT else block >= floor
        weights = tl.where(passes & (weights >= min_p), weights, 0)
        word = _hash_round(_hash_round(ids.to(tl.uint32) ^ SALT) ^ key)
        draws = weights / -tl.log(((word >> (32 - BITS)).to(tl.float32) + 0.5) * 0.5**BITS)
        best, best_ids = tl.where(draws > best, draws, best), tl.where(draws > best, ids, best_ids)
        mass += weights
    _, token = _first_best(best, best_ids, VOCAB)
    return token, tl.sum(mass, axis=0)


@helper
def _hash_round(x: tl.tensor) -> tl.tensor:
    """Apply one round of `noise.scramble`. It needs no mask, since uint32 arithmetic wraps."""
    x = (x ^ (x >> 16)) * FIRST_FACTOR
    x = (x ^ (x >> 15)) * SECOND_FACTOR
    return x ^ (x >> 16)
