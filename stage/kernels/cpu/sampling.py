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
from stage.kernels.cpu.primitives.softmax import exp, peak

_scramble, _uniform = scalar(noise.scramble), scalar(noise.uniform)


def sample(logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
    tokens, log_totals = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits))
    _sample(*map(array, (tokens, log_totals, logits, *metadata)))
    return tokens, log_totals


@kernel
def _sample(
    tokens: Array,
    log_totals: Array,
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    keys: Array,
) -> None:
    for i in prange(len(logits)):
        row, weights = logits[i], np.empty(logits.shape[1], float32)
        top = peak(row)
        log_totals[i] = top + np.log(_weigh(weights, row, top, float32(1)))
        if not np.isfinite(log_totals[i]):
            tokens[i] = NO_TOKEN
        elif temperature[i] == 0:
            tokens[i] = _find(row, top)
        else:
            total = _weigh(weights, row, top, temperature[i])
            if min_p[i] > 0:
                total = _drop_below(weights, min_p[i])
            if 0 < top_k[i] < len(row):
                total = _keep_heaviest(weights, top_k[i], True)
            if top_p[i] < 1:
                _keep_heaviest(weights, top_p[i] * total, False)
            tokens[i] = _race(weights, keys[i])


@helper
def _weigh(weights: Array, logits: Array, top: Any, temperature: Any) -> Any:
    """Fill in unnormalised probabilities, and return their sum."""
    total = 0.0
    for token in range(len(logits)):
        weights[token] = exp((logits[token] - top) / temperature)
        total += weights[token]
    return total


@helper
def _find(logits: Array, value: Any) -> int:
    token = 0
    while logits[token] != value:
        token += 1
    return token


@helper
def _keep_heaviest(weights: Array, enough: Any, by_count: bool) -> Any:
    """Zero all but the heaviest tokens whose count, or weight, is `enough`. Return what is left.

    Positive floats sort as their bits do, so the cut is found by bisecting those.
    """
    low, high = 0, to_bits(float32(1)) + 1
    while high - low > 1:
        middle = (low + high) // 2
        cut, kept = from_bits(int32(middle)), float32(0)
        for token in range(len(weights)):
            share = float32(1) if by_count else weights[token]
            kept += share if weights[token] >= cut else float32(0)
        low, high = (middle, high) if kept >= enough else (low, middle)
    return _drop_below(weights, from_bits(int32(low)))


@helper
def _drop_below(weights: Array, cut: Any) -> Any:
    total = 0.0
    for token in range(len(weights)):
        weights[token] = weights[token] if weights[token] >= cut else float32(0)
        total += weights[token]
    return total


@helper
def _race(weights: Array, key: int) -> int:
    """The argmax of weight / -log(u), which is that of log(weight) + Gumbel noise."""
    winner, best = 0, 0.0
    for token in range(len(weights)):
        u = _uniform(_scramble(key, token))
        # Since -log(u) >= 1 - u, nearly every token loses without a logarithm.
        if weights[token] > best * (1 - u) and weights[token] > best * -np.log(u):
            winner, best = token, weights[token] / -np.log(u)
    return winner
