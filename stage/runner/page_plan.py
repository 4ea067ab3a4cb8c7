"""What the pages of a model hold, on one rank and on all together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from stage.cache.groups import CacheGroups
from stage.cache.layout import KVLayers, PageLayout, shard_heads
from stage.collectives import PageCut, Partition
from stage.kernels.states import StateLayout
from stage.models.config import ModelConfig


@dataclass(frozen=True)
class PagePlan:
    groups: CacheGroups
    layers: KVLayers
    layout: PageLayout  # of this rank's share of a page
    whole: PageLayout
    cut: PageCut
    states: StateLayout | None

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        planes: int,
        dtypes: tuple[torch.dtype, torch.dtype],
        partition: Partition,
        degrees: Sequence[int],
    ) -> Self:
        """`dtypes` are those of activations and of KV, and `degrees` all that a cluster has."""
        groups, heads, (dtype, kv_dtype) = config.cache_groups, config.num_kv_heads, dtypes
        width, draft = shard_heads(heads, degrees), 0

        def page(layers: KVLayers, heads: int) -> PageLayout:
            return config.page_layout(layers, heads, kv_dtype.itemsize, shards=heads // width)

        if config.has_draft_layer:  # each shard also keeps the page's latest hidden state
            layer_bytes = page(KVLayers(0, 1, 1, 0), width).page_bytes
            draft = 1 + -(-config.hidden_size * dtype.itemsize // layer_bytes)
        coda = groups.coda_per_page - config.has_draft_layer
        layers = KVLayers(groups.prelude_per_page, groups.layers_per_page, planes, coda, draft)
        layout, whole = page(layers, len(partition.of(heads))), page(layers, heads)
        if not (recurrent := config.recurrent):
            return cls(groups, layers, layout, whole, PageCut(whole.shards), None)
        cut = PageCut.with_states(whole.shards, degrees)
        shard, held = recurrent.shape.share(cut.state_shards), cut.held(partition, is_state=True)
        states = StateLayout.of(shard, len(held), _part_bytes(whole, cut))
        groups = groups.with_state(states.pages(len(recurrent.layers)))
        return cls(groups, layers, layout, whole, cut, states)

    @property
    def part_bytes(self) -> int:
        return _part_bytes(self.whole, self.cut)


def _part_bytes(whole: PageLayout, cut: PageCut) -> int:
    return whole.page_bytes // (cut.shards * cut.parts)
