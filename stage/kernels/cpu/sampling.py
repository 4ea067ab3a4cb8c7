"""Gumbel-max sampling with min-p, top-k and top-p, without sorting the vocabulary."""

from typing import Any, cast

import numpy as np
import torch
from numpy import float32, int32
from torch import Tensor

from stage.kernels import noise
from stage.kernels.base import (
    MASK_BITS,
    NO_SLOT,
    NO_TOKEN,
    OUTPUT_COUNT,
    SamplingMetadata,
    SamplingTables,
)
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.primitives.jit import Array, array, helper, inline
from stage.kernels.cpu.primitives.jobs import Thread, kernel
from stage.kernels.cpu.primitives.pool import claim_tasks
from stage.kernels.cpu.primitives.simd import address, from_bits, to_bits
from stage.kernels.cpu.primitives.softmax import exp, row_max
from stage.kernels.cpu.primitives.vector import encode

_scramble, _uniform = inline(noise.scramble), inline(noise.uniform)


def sample(
    logits: Tensor, metadata: SamplingMetadata, tables: SamplingTables, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, lse = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits))
    arrays = (type(each)(*map(array, each)) for each in cast("Any", (metadata, tables)))
    outputs = tokens, lse, torch.empty(0, logits.shape[1]) if kept is None else kept
    launch(_sample, len(logits), *map(array, outputs), array(logits), *arrays)
    return tokens, lse


@kernel
def _sample(
    thread: Thread,
    tokens: Array,
    lse: Array,
    kept: Array,
    logits: Array,
    metadata: Any,
    tables: Any,
) -> None:
    spare = np.empty(logits.shape[1], float32)
    for i in claim_tasks(thread):
        row = kept[i] if len(kept) else spare
        encode(address(row, (0,)), address(logits, (i,)), 0, len(row), True)
        tokens[i], lse[i] = _sample_row(row, i, metadata, tables, len(kept) > 0)


@helper
def _sample_row(
    logits: Array, i: Any, metadata: Any, tables: Any, marks_cuts: bool
) -> tuple[int, float]:
    weights, top = np.empty(len(logits), float32), row_max(logits)
    lse = top + np.log(_fill_weights(weights, logits, top, float32(1)))
    if metadata.penalty_slot[i] != NO_SLOT or metadata.mask_slot[i] != NO_SLOT:
        logits = _penalise(logits, i, metadata, tables)
        top = row_max(logits)
    # numba's `isfinite` computes x - x, which may be reordered into 0 when x is a sum.
    if not (abs(lse) < np.inf and abs(top) < np.inf):
        return NO_TOKEN, lse
    if metadata.temperature[i] == 0:
        return _index_of(logits, top), lse
    total = _fill_weights(weights, logits, top, metadata.temperature[i])
    if metadata.min_p[i] > 0:
        total = _drop_below(weights, metadata.min_p[i])
    if 0 < metadata.top_k[i] < len(logits):
        total = _keep_top(weights, metadata.top_k[i], True)
    if metadata.top_p[i] < 1:
        _keep_top(weights, metadata.top_p[i] * total, False)
    if marks_cuts and (metadata.min_p[i] > 0 or metadata.top_k[i] > 0 or metadata.top_p[i] < 1):
        for token in range(len(logits)):
            logits[token] = logits[token] if weights[token] else -np.inf
    return _gumbel_argmax(weights, metadata.key[i]), lse


@helper
def _penalise(scores: Array, i: int, metadata: Any, tables: Any) -> Array:
    slot, mask_slot = metadata.penalty_slot[i], metadata.mask_slot[i]
    if slot != NO_SLOT:
        counts, biases = tables.counts[slot].copy(), tables.biases[slot]
        for draft in range(metadata.num_drafts[i]):
            counts[metadata.input_token[i - draft]] += OUTPUT_COUNT
        for token in range(len(scores)):
            score = scores[token] + biases[token]
            if counts[token]:
                repetition, outputs = metadata.repetition_penalty[i], counts[token] // OUTPUT_COUNT
                score = score / repetition if score > 0 else score * repetition
                score -= metadata.presence_penalty[i] * float32(outputs > 0)
                score -= metadata.frequency_penalty[i] * float32(outputs)
            scores[token] = score
    if mask_slot != NO_SLOT:
        for token in range(len(scores)):
            if not (tables.masks[mask_slot, token // MASK_BITS] >> (token % MASK_BITS)) & 1:
                scores[token] = -np.inf
    return scores


@helper
def _fill_weights(weights: Array, logits: Array, max_logit: Any, temperature: Any) -> Any:
    """Fill in unnormalised probabilities, and return their sum."""
    total = 0.0
    for token in range(len(logits)):
        weights[token] = exp((logits[token] - max_logit) / temperature)
        total += weights[token]
    return total


@helper
def _index_of(logits: Array, value: Any) -> int:
    token = 0
    while logits[token] != value:
        token += 1
    return token


@helper
def _keep_top(weights: Array, target: Any, by_count: bool) -> Any:
    """Zero all but the top weights whose count, or sum, reaches `target`. Return the sum kept.

    Positive floats sort as their bits do, so the cutoff is found by bisecting the bits.
    """
    low, high = 0, to_bits(float32(1)) + 1
    while high - low > 1:
        middle = (low + high) // 2
        cutoff, kept = from_bits(int32(middle)), float32(0)
        for token in range(len(weights)):
            share = float32(1) if by_count else weights[token]
            kept += share if weights[token] >= cutoff else float32(0)
        low, high = (middle, high) if kept >= target else (low, middle)
    return _drop_below(weights, from_bits(int32(low)))


@helper
def _drop_below(weights: Array, cutoff: Any) -> Any:
    total = 0.0
    for token in range(len(weights)):
        weights[token] = weights[token] if weights[token] >= cutoff else float32(0)
        total += weights[token]
    return total


@helper
def _gumbel_argmax(weights: Array, key: int) -> int:
    """Return the argmax of weight / -log(u), which equals that of log(weight) + Gumbel noise."""
    winner, best = 0, 0.0
    for token in range(len(weights)):
        u = _uniform(_scramble(key, token))
        # Since -log(u) >= 1 - u, nearly every token is ruled out without computing a logarithm.
        if weights[token] > best * (1 - u) and weights[token] > best * -np.log(u):
            winner, best = token, weights[token] / -np.log(u)
    return winner
