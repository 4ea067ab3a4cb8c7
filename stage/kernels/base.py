"""The interface that every set of kernels implements.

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
    """The pool holds the KV pages. Each set of kernels has its own layout for a head's block."""

    pages: Tensor  # [pages, *PageLayout.shape]
    cos_sin_cache: Tensor  # float32 [positions, 2, head_dim / 2]: cosines, then sines
    heads: int  # query heads
    window: int  # the most tokens that a query attends to, its own included

    @property
    def kv_heads(self) -> int:
        return self.pages.shape[2]

    @property
    def head_dim(self) -> int:
        return self.pages.shape[-1]

    @property
    def scratch_page(self) -> int:
        """Return the page that padding rows write to. It is never allocated to a sequence."""
        return len(self.pages) - 1


class AttentionSpan(NamedTuple):
    """A span maps consecutive rows of a pass to the tokens `start` to `stop` of one sequence."""

    start: int
    stop: int
    plane: int  # the first KV layer of the loop, prelude or coda that these rows run
    page_table: list[int]


def pack_spans(spans: Sequence[AttentionSpan]) -> NDArray[np.int32]:
    """Return attention metadata for unpadded passes: (start, stop, plane, *pages) for each span."""
    table = np.zeros((len(spans), 3 + pages_for(max(span.stop for span in spans))), np.int32)
    for row, (start, stop, plane, pages) in zip(table, spans, strict=True):
        row[: 3 + pages_for(stop)] = start, stop, plane, *pages[: pages_for(stop)]
    return table


class SamplingMetadata(NamedTuple):
    """Each tensor holds one sampling parameter, with an entry for every row."""

    temperature: Tensor  # float32
    top_k: Tensor  # int64
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    keys: Tensor  # int64, from `noise.key`


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Embedding(Linear, Protocol):
    """An embedding can also be called as the LM head, so that tied weights are stored once."""

    def lookup(self, tokens: Tensor) -> Tensor:
        """Return the tokens' embeddings as float32."""


class Norm(Protocol):
    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """Add `add` to `x` in place, and return the RMS norm of each row of `x`."""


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
        """Build a linear layer from an [out, in] weight that still has the checkpoint's dtype."""

    def embedding(self, weight: Tensor) -> Embedding: ...

    def allocate_pages(self, shape: tuple[int, ...]) -> Tensor: ...

    def norm(self, weight: Tensor, eps: float) -> Norm: ...

    def build_attn_metadata(
        self, pool: KVPool, spans: Sequence[AttentionSpan], rows: int
    ) -> NDArray[np.int32]:
        """Build one pass's attention metadata on the host. Rows beyond the spans are padding."""

    def attention(self, pool: KVPool, attn_metadata: Tensor) -> Attention: ...

    def copy_kv(self, pool: KVPool, copies: Tensor, layers: int) -> None:
        """Copy tokens' KV from one plane of `layers` layers to the planes that follow it.

        Each int32 row of `copies` is (page, token in the page, first source layer, planes to fill).
        """

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        """Return silu(gate) * up, for rows that hold gate and up side by side."""

    def capture(self, loop: Loop) -> Loop:
        """Return an equivalent of `loop` that may be faster.

        `loop` must not read tensor values on the host. A result is valid only until the next call.
        """

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        """Return each row's token, sampled by Gumbel-max, and the log-sum-exp of its logits.

        Temperature applies first, then min-p, top-k and top-p. The last two each keep the smallest
        set of likeliest tokens that reaches their bound, and all tokens that tie with its last.
        """
