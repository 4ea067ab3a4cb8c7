"""The shape of a KV page."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from stage.api import PAGE_TOKENS

SCALE_BYTES = 4  # in 8-bit KV, each token's key or value of a head has a float32 scale


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class KVLayers:
    """A page's KV layers in order: the prelude's, a plane of core layers per loop, the coda's."""

    prelude: int  # this, `core` and `coda` are those of one cache group
    core: int
    planes: int  # 1 if all loops share one
    coda: int
    draft: int = 0  # a draft layer's one, and the room for the hidden state that a page keeps

    def loop_start(self, depth: int) -> int:
        return self.prelude + min(depth, self.planes - 1) * self.core

    @property
    def coda_start(self) -> int:
        return self.prelude + self.planes * self.core

    @property
    def draft_start(self) -> int:
        return self.coda_start + self.coda

    @property
    def total(self) -> int:
        return self.draft_start + self.draft


@dataclass(frozen=True)
class PageLayout:
    """One page is 16 tokens of a group's KV layers in one block, which moves as one descriptor.

    Where workers differ in degree, it is cut by heads into *shards*, so that a rank finds its heads
    in one piece. Shards are as wide as can be, since attention reads a layer's heads in one run.
    """

    kv_layers: int
    kv_heads: int
    head_dim: int
    element_bytes: int
    shards: int = 1
    vectors: int = 2  # for each token and head: a key and a value, or only a latent

    @property
    def shape(self) -> tuple[int, int, int, int, int, int]:
        """In 8-bit KV, the last dimension also makes room for the scales."""
        width = self.head_dim + (SCALE_BYTES if self.element_bytes == 1 else 0)
        heads = self.kv_heads // self.shards
        return self.shards, self.kv_layers, heads, self.vectors, PAGE_TOKENS, width

    @property
    def page_bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes


def shard_heads(kv_heads: int, degrees: Iterable[int]) -> int:
    """Return the most heads in a shard for which ranks of each of these degrees hold whole ones."""
    return math.gcd(*(max(1, kv_heads // degree) for degree in degrees))
