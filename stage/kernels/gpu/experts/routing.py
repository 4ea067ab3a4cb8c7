"""Chooses each row's experts, sorts the pairs by expert, and adds up each row's outputs."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels import base
from stage.kernels.base import Routing
from stage.kernels.gpu.jit import INFINITY, cdiv, helper, kernel, next_power_of_2

_LEAST_SHARE = tl.constexpr(base.LEAST_SHARE)
_BLOCK = 1024  # of pairs to search, or of a row's elements to add up


class Pairs(NamedTuple):
    """The pairs of a batch, sorted by expert and then by row."""

    rows: Tensor  # int32 [pairs]: the row of each
    ends: Tensor  # int32 [experts]: where each expert's pairs end
    places: Tensor  # int32 [rows, top_k]: where each row's pairs are
    shares: Tensor  # float32 [rows, top_k]: their weights in the row's sum


def route(logits: Tensor, routing: Routing) -> Pairs:
    assert logits.is_contiguous()
    (rows, count), top_k = logits.shape, routing.top_k
    chosen = logits.new_empty(rows, top_k, dtype=torch.int32)
    pairs = Pairs(
        rows=chosen.new_empty(rows * top_k),
        ends=chosen.new_empty(count),
        places=torch.empty_like(chosen),
        shares=torch.empty_like(chosen, dtype=torch.float32),
    )
    groups = routing.groups if routing.top_groups < routing.groups else 1
    _route[(rows,)](
        chosen=chosen,
        shares=pairs.shares,
        logits=logits,
        bias=routing.bias,
        COUNT=count,
        PADDED=next_power_of_2(count),
        TOP_K=top_k,
        IS_NORMALISED=routing.is_normalised,
        IS_SIGMOID=routing.is_sigmoid,
        GROUPS=groups,
        PADDED_GROUPS=next_power_of_2(groups),
        TOP_GROUPS=routing.top_groups,
        SCALE=routing.scale,
    )
    _sort_pairs[(count,)](pairs, chosen, rows, top_k, _BLOCK)
    return pairs


def combine(outputs: Tensor, pairs: Pairs) -> Tensor:
    assert outputs.is_contiguous()
    (rows, top_k), width = pairs.places.shape, outputs.shape[1]
    out = outputs.new_empty(rows, width)
    _combine[rows, cdiv(width, _BLOCK)](out, outputs, pairs, width, top_k, _BLOCK)
    return out


@kernel
def _route(
    chosen: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_NORMALISED: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """Even a row of NaN, which padding may be, gets experts that differ. Its shares are NaN."""
    row, expert = tl.program_id(0), tl.arange(0, PADDED)
    is_allowed = expert < COUNT
    scores = tl.load(logits + row * COUNT + expert, is_allowed, -INFINITY).to(tl.float32)
    if IS_SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
        weights = scores + 0 * tl.sum(scores, axis=0)  # so that any NaN spoils the row
    else:
        weights = tl.exp(scores - tl.max(tl.where(scores == scores, scores, -INFINITY), axis=0))
        weights /= tl.sum(weights, axis=0)
    if bias is not None:
        scores = weights + tl.load(bias + expert, is_allowed, 0)
    if GROUPS > 1:
        group = tl.arange(0, PADDED_GROUPS)
        is_member = expert[None, :] // (COUNT // GROUPS) == group[:, None]
        members = tl.where(is_member & (scores == scores)[None, :], scores[None, :], -INFINITY)
        best = tl.max(members, axis=1)
        first = tl.min(tl.where(members == best[:, None], expert[None, :], PADDED), axis=1)
        second = tl.max(tl.where(expert[None, :] == first[:, None], -INFINITY, members), axis=1)
        is_kept = _ranks(best + second, group < GROUPS, TOP_GROUPS) < TOP_GROUPS
        is_allowed = tl.max((is_member & is_kept[:, None]).to(tl.int32), axis=0) > 0
    ranks = _ranks(scores, is_allowed, TOP_K)
    is_chosen = ranks < TOP_K
    if IS_NORMALISED:
        weights /= tl.sum(tl.where(is_chosen, weights, 0), axis=0) + _LEAST_SHARE
    tl.store(chosen + row * TOP_K + ranks, expert, is_chosen)
    tl.store(shares + row * TOP_K + ranks, weights * SCALE, is_chosen)


@helper
def _ranks(scores: tl.tensor, is_allowed: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Return the rank of each of the best allowed scores, and at least `TOP_K` for the others."""
    index = tl.arange(0, scores.shape[0])
    scores = tl.where(scores == scores, scores, -INFINITY)
    ranks = tl.where(is_allowed, TOP_K, TOP_K + 1)
    for rank in range(TOP_K):
        is_free = ranks == TOP_K
        top = tl.max(tl.where(is_free, scores, -INFINITY), axis=0)
        best = tl.min(tl.where(is_free & (scores == top), index, scores.shape[0]), axis=0)
        ranks = tl.where(index == best, rank, ranks)
    return ranks


@kernel
def _sort_pairs(
    pairs: tl.tuple, chosen: tl.tensor, rows: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program counts the pairs of the experts before its own, and lists its own after those."""
    expert, total = tl.program_id(0), rows * TOP_K
    earlier = tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, total, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + pair, pair < total, expert) < expert).to(tl.int32)
    end = tl.sum(earlier, axis=0)
    for first in range(0, total, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + pair, pair < total, -1) == expert
        place = end + tl.cumsum(is_own.to(tl.int32), axis=0) - 1
        tl.store(pairs.rows + place, pair // TOP_K, is_own)
        tl.store(pairs.places + pair, place, is_own)
        end += tl.sum(is_own.to(tl.int32), axis=0)
    tl.store(pairs.ends + expert, end)


@kernel
def _combine(
    out: tl.tensor,
    outputs: tl.tensor,
    pairs: tl.tuple,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        place = tl.load(pairs.places + row * TOP_K + rank).to(tl.int64)
        output = tl.load(outputs + place * WIDTH + column, column < WIDTH, 0)
        total += tl.load(pairs.shares + row * TOP_K + rank) * output.to(tl.float32)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
