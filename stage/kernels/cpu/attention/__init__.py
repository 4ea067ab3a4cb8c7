"""Paged attention: one kernel writes each row's KV, and another attends."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.kernels.base import AttentionSpans, AttentionSpec, SharedKey
from stage.kernels.cpu import recurrent
from stage.kernels.cpu.attention import latent, on_amx, on_vectors
from stage.kernels.cpu.attention.blocks import rows_per_block
from stage.kernels.cpu.attention.layout import (
    BLOCK_ROWS,
    FIELDS,
    PLANE,
    POSITION,
    REACH,
    SLOT,
    Pages,
)
from stage.kernels.cpu.attention.rotary import write_kv
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.primitives import amx, tile
from stage.kernels.cpu.primitives.jit import array, entry, handle, optional_array
from stage.kernels.states import RecurrentSpec, StatePool


class PagedAttention(NamedTuple):
    pages: list[Pages]  # for each cache group
    metadata: Tensor
    uses_amx: bool
    states: StatePool | None = None
    state_rows: Tensor | None = None

    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        self._write(qkv, layer, spec)
        return self.attend(qkv, layer, spec)

    def store(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        self._write(qkv, layer, spec)
        return qkv[:, : self.pages[0].heads * self.pages[0].head_dim]

    def _write(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> None:
        norm = (array(spec.qk_norm.weights), spec.qk_norm.eps) if spec.qk_norm else (None, 0.0)
        rotation = *spec.rope_tables, *norm, optional_array(spec.query_scales)
        shared = handle(qkv), self.metadata.numpy(), layer, self.pages[spec.cache_group]
        launch(write_kv, qkv.shape[0], *shared, rotation)

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        """Any columns after the queries are left unread."""
        pages, rows = self.pages[spec.cache_group], queries.shape[0]
        out = torch.empty(rows, pages.heads * pages.head_dim, dtype=queries.dtype)
        shared = handle(queries), self.metadata.numpy(), layer, pages
        attend = on_amx.attend if self.uses_amx else on_vectors.attend
        how = spec.window, spec.scale, optional_array(spec.sinks)
        launch(attend, rows * pages.kv_heads, *shared, handle(out), *how)
        return out

    def attend_latent(
        self, inputs: SharedKey, layer: int, scale: float, chosen: Tensor | None
    ) -> Tensor:
        layer_rows = latent.LayerRows(self.metadata.numpy(), layer, self.pages[0])
        return latent.attend(layer_rows, inputs, scale, chosen)

    def choose_tokens(self, inputs: SharedKey, weights: Tensor, layer: int, top_k: int) -> Tensor:
        layer_rows = latent.LayerRows(self.metadata.numpy(), layer, self.pages[0])
        return latent.choose_tokens(layer_rows, inputs, weights, top_k)

    def recur(self, projected: Tensor, rates: Tensor, layer: int, spec: RecurrentSpec) -> Tensor:
        assert self.states and self.state_rows is not None
        return recurrent.recur(self.states, self.state_rows, projected, rates, layer, spec)


@entry
def build_metadata(
    spans: AttentionSpans, rows: int, group: int, uses_amx: bool
) -> NDArray[np.int32]:
    """Describe each row, as `layout` says, for `group` query heads on each KV head."""
    metadata, row = np.empty((rows, FIELDS), np.int32), 0
    most = rows_per_block(amx.ROWS if uses_amx else tile.ROWS, group)
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        for position in range(start, stop):
            metadata[row, POSITION], metadata[row, PLANE] = position, spans[span, 2]
            count = 0 if (position - start) % most else min(most, stop - position)
            metadata[row, SLOT], metadata[row, BLOCK_ROWS] = spans[span, 3], count
            metadata[row, REACH] = spans[span, 4] if spans.shape[1] > 4 else 0
            row += 1
    return metadata
