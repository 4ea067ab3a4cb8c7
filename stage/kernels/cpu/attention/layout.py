"""How the CPU lays out a head's block of a page: its values, and then its keys, transposed.

With n = `interleaved`, values are [16 tokens / n, head_dim, n], and keys are [head_dim / n, 16, n],
so that a load serves 16 tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stage.kernels.base import KVPool
from stage.kernels.cpu.primitives.jit import Array, array
from stage.kernels.cpu.primitives.products import interleaved, left_type

VALUES, KEYS = range(2)
# The columns of attention's metadata, which has a row for each token. Consecutive rows of a
# sequence form a block, whose first row has their number, and whose other rows have 0.
POSITION, PLANE, SLOT, BLOCK_ROWS, REACH = range(FIELDS := 5)


class Pages(NamedTuple):
    """A pool as kernels take it, with the page tables of one cache group."""

    elements: Array  # [pages * shards, layers, heads, 2, all of one half's elements and scales]
    scales: Array | None  # float32 [pages * shards, layers, heads, 2, 16]
    tables: Array
    cos_sin_cache: Array
    heads: int
    kv_heads: int
    shards: int
    head_dim: int
    steps: int  # n
    left: Array  # has the type in which queries and probabilities are multiplied
    rotates_by_row: bool

    @classmethod
    def of(cls, pool: KVPool, dtype: torch.dtype, uses_amx: bool, group: int = 0) -> "Pages":
        left = dtype if uses_amx else left_type(dtype, pool.pages.dtype)
        return cls(
            array(pool.pages.flatten(-2).flatten(0, 1)),
            array(pool.scales.flatten(0, 1)) if pool.is_quantized else None,
            array(pool.page_tables[group]),
            array(pool.cos_sin_cache),
            pool.heads,
            pool.kv_heads,
            pool.shards,
            pool.head_dim,
            interleaved(pool.pages.dtype),
            array(torch.empty(0, dtype=left)),
            pool.rotates_by_row,
        )


def copy_kv(pool: KVPool, copies: Tensor, layers: int) -> None:
    steps, halves = interleaved(pool.pages.dtype), pool.elements.flatten(-2)
    values = halves[..., VALUES, :].unflatten(-1, (-1, pool.head_dim, steps))
    keys = halves[..., KEYS, :].unflatten(-1, (pool.head_dim // steps, -1, steps))
    for page, token, first, times in copies.tolist():
        parts = [values[page, ..., token // steps, :, token % steps], keys[page, ..., token, :]]
        for stored in [*parts, pool.scales[page, ..., token]] if pool.is_quantized else parts:
            planes = stored[:, first : first + (times + 1) * layers].unflatten(1, (-1, layers))
            planes[:, 1:] = planes[:, :1]
