"""FlashAttention 3 for the long spans of a pass, on Hopper and where it is installed.

It knows no layers, planes or shards. So the pool is shown to it with a page for each layer of each
shard, and a span's plane is folded into its page table.
"""

import importlib
from functools import cache
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor

from stage.kernels.base import NO_WINDOW, AttentionSpec, KVPool, ModelShape
from stage.kernels.gpu.jit import LaunchContext

_MAX_HEAD_DIM, _HEAD_MULTIPLE = 256, 8


class FlashBatch(NamedTuple):
    """The sequences that FlashAttention sees in every layer of a pass."""

    query_starts: Tensor  # int32 [sequences + 1]
    lengths: Tensor  # int32 [sequences]: the tokens that each one's last row attends to
    page_tables: Tensor  # int32 [cache groups, sequences, pages]

    @classmethod
    def of(cls, pool: KVPool, sequences: Tensor) -> "FlashBatch":
        """Build the batch from that section of the attention metadata."""
        starts, lengths, planes, slots = sequences
        tables = pool.page_tables.index_select(1, slots[:-1])
        return cls(
            starts, lengths[:-1], planes[:-1, None].add(tables, alpha=pool.shards * pool.layers)
        )


@cache
def version() -> str | None:
    """Return the installed version of FlashAttention 3, if there is one."""
    return next((each.version for each in metadata.distributions(name="flash_attn_3")), None)


def applies(shape: KVPool | ModelShape, context: LaunchContext, dtype: torch.dtype) -> bool:
    """It has no sinks, no reach, and one scale for a head of 8-bit KV, not one for each token."""
    return (
        version() is not None
        and context.capability[0] == 9
        and dtype.itemsize == 2
        and shape.kv_dtype is None
        and not (shape.has_sinks or shape.has_reach)
        and shape.head_dim <= _MAX_HEAD_DIM
        and shape.head_dim % _HEAD_MULTIPLE == 0
    )


def attend(
    pool: KVPool, batch: FlashBatch, queries: Tensor, layer: int, spec: AttentionSpec
) -> Tensor:
    """Attend with rotated queries. The rows of a sequence of no length get zeros."""
    # The tuner makes the first call, so an install that is broken only costs the candidate.
    interface = importlib.import_module("flash_attn_interface")
    by_shard, outputs = queries.view(len(queries), pool.shards, -1, pool.head_dim), []
    for shard, own_queries in enumerate(by_shard.unbind(dim=1)):
        pages = pool.pages.flatten(0, 2)[shard * pool.layers + layer :]
        keys, values = pages.permute(2, 0, 3, 1, 4)  # each [pages, 16, KV heads, head_dim]
        out: Tensor = interface.flash_attn_with_kvcache(
            own_queries,
            keys,
            values,
            cache_seqlens=batch.lengths,
            page_table=batch.page_tables[spec.cache_group],
            cu_seqlens_q=batch.query_starts,
            max_seqlen_q=len(queries),
            softmax_scale=spec.scale,
            causal=True,
            window_size=(-1, -1) if spec.window == NO_WINDOW else (spec.window - 1, 0),
        )
        outputs.append(out.flatten(1))
    return torch.cat(outputs, dim=1) if pool.shards > 1 else outputs[0]
