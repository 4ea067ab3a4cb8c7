"""Chooses a row's experts."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from stage.kernels.base import LEAST_SHARE, Routing
from stage.kernels.cpu.primitives.jit import Array, helper, optional_array
from stage.kernels.cpu.primitives.simd import widen


class RoutingArrays(NamedTuple):
    """A `Routing` as kernels take it."""

    top_k: int
    is_normalised: bool
    is_sigmoid: bool
    groups: int
    top_groups: int
    scale: float
    bias: Array

    @classmethod
    def of(cls, routing: Routing) -> "RoutingArrays":
        return cls(*routing[:-1], optional_array(routing.bias))


@helper
def choose(chosen: Array, shares: Array, logits: Array, routing: RoutingArrays) -> None:
    """Even a row of NaN gets experts that differ, and its shares are NaN."""
    count, top, total = len(logits), float32(-np.inf), float32(0)
    every, scores = np.empty(count, float32), np.empty(count, float32)
    for expert in range(count):
        scores[expert] = widen(logits[expert])
        top = max(top, scores[expert])
    for expert in range(count):
        logit = scores[expert]
        every[expert] = 1 / (1 + np.exp(-logit)) if routing.is_sigmoid else np.exp(logit - top)
        total += every[expert]
    for expert in range(count):
        every[expert] /= 1 if routing.is_sigmoid else total
        if len(routing.bias):
            scores[expert] = every[expert] + routing.bias[expert]
        elif routing.is_sigmoid:
            scores[expert] = every[expert]
    is_taken, kept = np.zeros(count, np.bool_), float32(LEAST_SHARE)
    if routing.top_groups < routing.groups:
        _leave_out_groups(is_taken, scores, routing.groups, routing.top_groups)
    for rank in range(len(chosen)):
        chosen[rank] = _take_best(is_taken, scores)
        kept += every[chosen[rank]]
    scale = routing.scale + 0 * total  # so that a NaN spoils the row even if it was not chosen
    for rank in range(len(chosen)):
        shares[rank] = every[chosen[rank]] / (kept if routing.is_normalised else 1) * scale


@helper
def _leave_out_groups(is_taken: Array, scores: Array, groups: int, top_groups: int) -> None:
    """Mark the experts of all but the best groups as taken."""
    size, sums = len(scores) // groups, np.zeros(groups, float32)
    is_kept = np.zeros(groups, np.bool_)
    for group in range(groups):
        own = slice(group * size, (group + 1) * size)
        for _ in range(2):
            sums[group] += scores[group * size + _take_best(is_taken[own], scores[own])]
    for _ in range(top_groups):
        _take_best(is_kept, sums)
    for expert in range(len(scores)):
        is_taken[expert] = not is_kept[expert // size]


@helper
def _take_best(is_taken: Array, scores: Array) -> int:
    best = -1
    for index in range(len(scores)):
        if not is_taken[index] and (best < 0 or scores[index] > scores[best]):
            best = index
    is_taken[best] = True
    return best
