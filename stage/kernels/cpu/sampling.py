"""Gumbel-max sampling with min-p, top-k and top-p, without sorting the vocabulary."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32, int32
from torch import Tensor

from stage.kernels import noise
from stage.kernels.base import NO_TOKEN, SamplingMetadata
from stage.kernels.cpu.primitives.jit import Array, array, helper, kernel, scalar
from stage.kernels.cpu.primitives.simd import from_bits, to_bits
from stage.kernels.cpu.primitives.softmax import exp, row_max

_scramble, _uniform = scalar(noise.scramble), scalar(noise.uniform)


def sample(logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
    tokens, lse = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits))
    _sample(*map(array, (tokens, lse, logits, *metadata)))
    return tokens, lse


@kernel
def _sample(
    tokens: Array,
    lse: Array,
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    keys: Array,
) -> None:
    for i in prange(len(logits)):
        row, weights = logits[i], np.empty(logits.shape[1], float32)
        max_logit = row_max(row)
        lse[i] = max_logit + np.log(_fill_weights(weights, row, max_logit, float32(1)))
        if not np.isfinite(lse[i]):
            tokens[i] = NO_TOKEN
        elif temperature[i] == 0:
            tokens[i] = _index_of(row, max_logit)
        else:
            total = _fill_weights(weights, row, max_logit, temperature[i])
            if min_p[i] > 0:
                total = _drop_below(weights, min_p[i])
            if 0 < top_k[i] < len(row):
                total = _keep_top(weights, top_k[i], True)
            if top_p[i] < 1:
                _keep_top(weights, top_p[i] * total, False)
            tokens[i] = _gumbel_argmax(weights, keys[i])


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
