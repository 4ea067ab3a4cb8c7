"""The candidates for attention, and the sizes into which each cuts a pass."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from stage.kernels.base import KVPool, ModelShape
from stage.kernels.gpu.attention import flash
from stage.kernels.gpu.jit import LaunchContext, cdiv, next_power_of_2
from stage.kernels.quantization import FP8

FLASH = "FlashAttention 3"
NARROW_ROWS = 16  # longer spans get wide tiles

_MIN_DOT_SIZE = 16


class AttentionTile(NamedTuple):
    key_bytes: int  # a program's shared memory for one block of keys
    query_bytes: int  # likewise for its queries, or 0 for as few as a row needs
    warps: int
    stages: int  # loading the page table takes every second one, so KV is prefetched from 5 on


NARROW_TILES = (  # these are bound by memory
    AttentionTile(2**14, 0, warps=4, stages=5),
    AttentionTile(2**13, 0, warps=4, stages=5),
    AttentionTile(2**14, 0, warps=4, stages=3),
    AttentionTile(2**13, 0, warps=4, stages=3),
)
WIDE_TILES = (  # and these by arithmetic
    AttentionTile(2**13, 2**14, warps=4, stages=5),
    AttentionTile(2**14, 2**15, warps=8, stages=3),
)
LARGE_TILES = (  # which take their place where shared memory allows
    AttentionTile(2**14, 2**15, warps=8, stages=5),
    AttentionTile(2**14, 2**14, warps=4, stages=5),
    AttentionTile(2**15, 2**15, warps=8, stages=5),
)


@dataclass(frozen=True)
class Tiling:
    tile: AttentionTile
    queries: int  # a tile's rows times the heads that share a KV head, padded
    rows: int
    tokens: int  # context tokens read at a time
    min_split_tokens: int  # the fewest context tokens that are worth a task
    target_splits: int  # this many splits, times the KV heads, fill the GPU
    slack: int  # a context of up to this many even shares is not cut, since merging has a cost

    @property
    def max_parts(self) -> int:
        """Return a bound on the number of parts.

        Only a context longer than an even share is cut, so rounding up at most doubles its splits.
        """
        return 2 * self.target_splits * self.rows


class Plan(NamedTuple):
    """How one pass attends."""

    is_decode: bool
    tilings: tuple[Tiling, ...]  # the narrow one, and then the wide one if the pass needs it
    has_flash: bool = False  # FlashAttention takes the spans that would get wide tiles


def padded_dim(head_dim: int) -> int:
    return max(_MIN_DOT_SIZE, next_power_of_2(head_dim))


def kv_heads_description(shape: KVPool | ModelShape) -> str:
    kind = {None: "", torch.int8: " in int8", FP8: " in FP8"}[shape.kv_dtype]
    return f"{shape.kv_heads} KV heads of size {shape.head_dim}{kind}"


def operation(shape: KVPool | ModelShape, is_decode: bool) -> str:
    heads = f"{shape.heads} heads over {kv_heads_description(shape)}"
    heads += " with sinks" * shape.has_sinks + " that may see ahead" * (
        shape.has_reach and not is_decode
    )
    return f"{'decode' if is_decode else 'prompt'} attention of {heads}"


def candidates(
    shape: KVPool | ModelShape, context: LaunchContext, dtype: torch.dtype, is_decode: bool
) -> tuple[str | AttentionTile, ...]:
    """Return the candidates. The first is the likeliest to be fast, and serves until tuned."""
    if is_decode:
        return NARROW_TILES
    tiles: tuple[AttentionTile, ...] = LARGE_TILES if context.has_large_tiles else WIDE_TILES
    if shape.kv_dtype:  # the other tiles leave too few registers for widening
        tiles = tuple(dict.fromkeys([tiles[0], WIDE_TILES[0]]))
    return (FLASH, *tiles) if flash.applies(shape, context, dtype) else tiles


def plan(
    pool: KVPool, context: LaunchContext, dtype: torch.dtype, rows: int, is_decode: bool
) -> Plan:
    """Return the plan of a pass. `dtype` is that of the activations, to which KV is widened."""
    # Narrow tiles are always those that were tuned for decoding.
    kinds = [True] if is_decode or rows <= NARROW_ROWS else [True, False]
    chosen = [
        context.chosen(operation(pool, kind), candidates(pool, context, dtype, kind))
        for kind in kinds
    ]
    # A smaller head would allow so many tokens and queries that the scores overflow the registers.
    head_bytes = max(128, padded_dim(pool.head_dim)) * dtype.itemsize
    shape = pool.heads // pool.kv_heads, pool.kv_heads, head_bytes, context.processors
    tilings = (_tiling(tile, *shape) for tile in chosen if isinstance(tile, AttentionTile))
    return Plan(is_decode, tuple(tilings), has_flash=FLASH in chosen)


@cache
def _tiling(
    tile: AttentionTile, group: int, kv_heads: int, head_bytes: int, processors: int
) -> Tiling:
    tokens = max(_MIN_DOT_SIZE, tile.key_bytes // head_bytes)
    queries = max(_MIN_DOT_SIZE, next_power_of_2(group), tile.query_bytes // head_bytes)
    min_tokens, programs, slack = (512, 2, 2) if tile.query_bytes else (128, 8, 1)
    splits = cdiv(programs * processors, kv_heads)
    return Tiling(tile, queries, queries // group, tokens, min_tokens, splits, slack)
