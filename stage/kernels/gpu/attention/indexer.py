"""The Triton kernels that score a row's tokens by their index keys, and list the best."""

import torch
import triton.language as tl
from torch import Tensor

from stage.api import PAGE_TOKENS
from stage.kernels.base import KVPool, SharedKey
from stage.kernels.gpu.attention import latent
from stage.kernels.gpu.attention.latent import load_queries, multiply_keys, position_of, split_range
from stage.kernels.gpu.attention.tiles import padded_dim
from stage.kernels.gpu.jit import LaunchContext, helper, kernel, next_power_of_2

_SCORED_ROWS = 256  # at a time, since each needs room for the scores of the longest context
_TOKEN_BYTES = 128  # a block of tokens has this many for each element of a key
_MAX_BLOCK = 8192  # of scores, in the search for the best


def choose_tokens(
    context: LaunchContext,
    pool: KVPool,
    rows: latent.LayerRows,
    inputs: SharedKey,
    weights: Tensor,
    top_k: int,
) -> Tensor:
    arguments = latent.store_keys(pool, rows, inputs, first=pool.head_dim - inputs.key.shape[1])
    (count, heads), longest = weights.shape, pool.page_tables.shape[2] * PAGE_TOKENS
    scores = weights.new_empty(min(count, _SCORED_ROWS), longest, dtype=torch.int32)
    chosen, block = scores.new_empty(count, top_k), min(_MAX_BLOCK, next_power_of_2(longest))
    for first in range(0, count, _SCORED_ROWS):
        own = min(_SCORED_ROWS, count - first)
        _score_tokens[own, latent.count_splits(context, own)](
            scores=scores,
            weights=weights,
            row_stride=weights.stride(0),
            first_row=first,
            **arguments,
            LONGEST=longest,
            TOP_K=top_k,
            BLOCK_HEADS=padded_dim(heads),
            TOKENS=_TOKEN_BYTES // weights.itemsize,
        )
        _select_tokens[(own,)](chosen, scores, rows, first, longest, top_k, block, num_warps=16)
    return chosen


@kernel
def _score_tokens(
    scores: tl.tensor,
    weights: tl.tensor,
    row_stride: tl.tensor,
    first_row: tl.tensor,
    layer_rows: tl.tuple,
    queries: tl.tuple,
    SIZES: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    LONGEST: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Store the scores as integers of the same order. A row that takes all tokens needs none."""
    place, head = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)
    row = first_row + place
    position = position_of(layer_rows, row)
    own = load_queries(queries, row, position, head, SIZES, HEADS, PADDED, PADDED_ROPE)
    factors = tl.load(weights + row * row_stride + head, head < HEADS, 0).to(tl.float32)
    begin, end = split_range(tl.where(position < TOP_K, 0, position + 1), TOKENS)
    for first in range(begin, end, TOKENS):
        token = first + tl.arange(0, TOKENS)
        products, _keys = multiply_keys(layer_rows, row, token, token < end, own, SIZES)
        score = tl.sum(tl.maximum(products, 0) * factors[None, :], axis=1)
        bits = score.to(tl.int32, bitcast=True)
        tl.store(scores + place * LONGEST + token, bits ^ (bits >> 31 & 0x7FFFFFFF), token < end)


@kernel
def _select_tokens(
    chosen: tl.tensor,
    scores: tl.tensor,
    layer_rows: tl.tuple,
    first_row: tl.tensor,
    LONGEST: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find the lowest score that is chosen, bit by bit, and list the tokens that reach it."""
    place = tl.program_id(0).to(tl.int64)
    own, target = scores + place * LONGEST, chosen + (first_row + place) * TOP_K
    length = position_of(layer_rows, first_row + place) + 1
    if length <= TOP_K:
        for first in range(0, TOP_K, BLOCK):
            token = first + tl.arange(0, BLOCK)
            tl.store(target + token, token, token < TOP_K)
    else:
        cut, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
        for _ in range(32):
            cut += tl.where(_count_above(own, length, cut + step - 1, BLOCK) >= TOP_K, step, 0)
            step >>= 1
        ties, listed = TOP_K - _count_above(own, length, cut, BLOCK), tl.full((), 0, tl.int32)
        for first in range(0, length, BLOCK):
            token = first + tl.arange(0, BLOCK)
            score = tl.load(own + token, token < length, -(2**31))
            is_tie = ((score == cut) & (token < length)).to(tl.int32)
            is_chosen = (score > cut) | ((is_tie > 0) & (tl.cumsum(is_tie, axis=0) <= ties))
            counted = is_chosen.to(tl.int32)
            tl.store(target + listed + tl.cumsum(counted, axis=0) - 1, token, is_chosen)
            ties, listed = ties - tl.sum(is_tie, axis=0), listed + tl.sum(counted, axis=0)


@helper
def _count_above(
    scores: tl.tensor, length: tl.tensor, bound: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    counts = tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, length, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(scores + token, token < length, -(2**31))
        counts += (score > bound.to(tl.int32)).to(tl.int32)
    return tl.sum(counts, axis=0)
