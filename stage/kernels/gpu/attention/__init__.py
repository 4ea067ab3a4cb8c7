"""Attention that reads pages in place, for prompts and for decoding alike.

A decode pass takes one launch, which also rotates, writes KV and merges. Any other pass has rows
that attend to each other, so its KV is written by a launch of its own.
"""

from dataclasses import dataclass

from torch import Tensor

from stage.kernels.base import AttentionSpec, KVPool, SharedKey
from stage.kernels.gpu import recurrent
from stage.kernels.gpu.attention import flash, indexer, kv_write, latent, metadata, paged, tiles
from stage.kernels.gpu.jit import LaunchContext
from stage.kernels.states import RecurrentSpec


@dataclass
class Attention:
    """The attention of one pass, for each of its layers."""

    context: LaunchContext
    pool: KVPool
    attn_metadata: Tensor
    is_decode: bool
    state_rows: Tensor | None = None
    _flash_batch: flash.FlashBatch | None = None

    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        """Write the rows' KV and attend. The output of padding rows may be uninitialised."""
        return self.attend(qkv if self.is_decode else self.store(qkv, layer, spec), layer, spec)

    def store(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        assert qkv.is_contiguous()
        return kv_write.rotate_and_store(self.pool, self.attn_metadata, qkv, layer, spec)

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        """In a decode pass, this takes q, k and v as they are."""
        assert queries.is_contiguous()
        context, pool, rows = self.context, self.pool, len(queries)
        plan = tiles.plan(pool, context, queries.dtype, rows, self.is_decode)
        if plan.has_flash:
            if self._flash_batch is None:
                sequences = metadata.sequences(self.attn_metadata, rows)
                self._flash_batch = flash.FlashBatch.of(pool, sequences)
            out = flash.attend(pool, self._flash_batch, queries, layer, spec)
        else:
            out = queries.new_empty(rows, pool.heads * pool.head_dim)
        paged.attend(out, queries, pool, self.attn_metadata, layer, spec, context, plan)
        return out

    def attend_latent(
        self, inputs: SharedKey, layer: int, scale: float, chosen: Tensor | None
    ) -> Tensor:
        rows = latent.LayerRows.of(self.pool, self.attn_metadata, layer)
        return latent.attend(self.context, self.pool, rows, inputs, scale, chosen)

    def choose_tokens(self, inputs: SharedKey, weights: Tensor, layer: int, top_k: int) -> Tensor:
        rows = latent.LayerRows.of(self.pool, self.attn_metadata, layer)
        return indexer.choose_tokens(self.context, self.pool, rows, inputs, weights, top_k)

    def recur(self, projected: Tensor, rates: Tensor, layer: int, spec: RecurrentSpec) -> Tensor:
        assert self.pool.states and self.state_rows is not None
        inputs = self.pool.states, self.state_rows, projected, rates
        return recurrent.recur(*inputs, layer, spec, self.is_decode)
