"""What every set of kernels provides.

Activations and KV have the kernels' `dtype`. The residual stream is always float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.cache.layout import pages_for

NO_TOKEN = -1  # sampled from a row whose logits are not finite


@dataclass(frozen=True)
class KVPool:
    """Pages of KV, and how they are written and read. The kernels order each head's block."""

    pages: Tensor  # [pages, *PageLayout.shape]
    cos_sin_cache: Tensor  # float32 [positions, 2, head_dim / 2]: cosines, then sines
    heads: int  # of queries
    window: int  # the most tokens that a query sees, its own among them

    @property
    def kv_heads(self) -> int:
        return self.pages.shape[2]

    @property
    def head_dim(self) -> int:
        return self.pages.shape[-1]

    @property
    def scratch_page(self) -> int:
        """The page that padding rows write to, and that no sequence is given."""
        return len(self.pages) - 1


class AttentionSpan(NamedTuple):
    """Where a run of rows belongs: tokens `start` to `stop` of the sequence with these pages."""

    start: int
    stop: int
    plane: int  # the KV layer at which their loop, prelude or coda begins
    page_table: list[int]


def pack_spans(spans: Sequence[AttentionSpan]) -> NDArray[np.int32]:
    """The plan for kernels that need no padding: a row for each place, with its fields in turn."""
    table = np.zeros((len(spans), 3 + pages_for(max(span.stop for span in spans))), np.int32)
    for row, (start, stop, plane, pages) in zip(table, spans, strict=True):
        row[: 3 + pages_for(stop)] = start, stop, plane, *pages[: pages_for(stop)]
    return table


class SamplingMetadata(NamedTuple):
    """How to sample each row."""

    temperature: Tensor  # float32
    top_k: Tensor  # int64
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    keys: Tensor  # int64, from `noise.key`


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Embedding(Linear, Protocol):
    """One copy of a weight that serves as the embedding and, if they are tied, as the head."""

    def lookup(self, tokens: Tensor) -> Tensor:
        """As float32."""


class Norm(Protocol):
    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """The RMS norm of each row of `x`, after adding `add` to `x` in place."""


class Attention(Protocol):
    def __call__(self, qkv: Tensor, layer: int) -> Tensor:
        """Rotate q and k, write k and v to their pages, and attend causally over those pages."""


class Loop(Protocol):
    def __call__(self, state: Tensor, attention: Attention, /) -> Tensor: ...


class Kernels(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepare an [out, in] weight, given in the type that it was stored in."""

    def embedding(self, weight: Tensor) -> Embedding: ...

    def allocate_pages(self, shape: tuple[int, ...]) -> Tensor:
        """Memory for a `KVPool`."""

    def norm(self, weight: Tensor, eps: float) -> Norm: ...

    def build_attn_metadata(
        self, pool: KVPool, spans: Sequence[AttentionSpan], rows: int
    ) -> NDArray[np.int32]:
        """On the host, for one pass through the layers. Rows beyond the places are padding."""

    def attention(self, pool: KVPool, attn_metadata: Tensor) -> Attention: ...

    def copy_kv(self, pool: KVPool, copies: Tensor, layers: int) -> None:
        """Copy a token's KV in a run of `layers` to the runs after it.

        Each row of `copies` is int32: a page, a token in it, the first layer, and how many times.
        """

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, for rows that hold the two side by side."""

    def capture(self, loop: Loop) -> Loop:
        """The same, maybe faster. `loop` must not read values, and a result lasts one call."""

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        """Each row's token by Gumbel-max, and the log-sum-exp of its float32 logits.

        After the temperature comes min-p. Then top-k and top-p each keep the fewest likeliest
        tokens that reach their bound, and all that tie with the last of them.
        """
