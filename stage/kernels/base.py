"""What every set of kernels provides.

Activations and KV have the kernels' `dtype`. The residual stream is always float32.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

NO_TOKEN = -1  # sampled from a row whose logits are not finite


@dataclass(frozen=True)
class KVPool:
    """Pages of KV, and the rotation that keys get on their way in."""

    pages: Tensor  # [pages, *PageLayout.shape]
    rotation: Tensor  # float32 [positions, 2, head_dim / 2]: cosines, then sines

    @property
    def values(self) -> Tensor:
        """[pages, KV layers, KV heads, 16 tokens, head_dim]"""
        return self.pages[:, :, :, 0]

    @property
    def keys(self) -> Tensor:
        """[pages, KV layers, KV heads, head_dim, 16 tokens]: one load serves 16 dot products."""
        *outer, tokens, head_dim = self.values.shape
        return self.pages[:, :, :, 1].view(*outer, head_dim, tokens)

    def repeat(self, page: int, token: int, layers: range, times: int) -> None:
        """Copy one token's KV in `layers` to each of the next `times` runs of as many layers."""
        for stored in (self.values[page, :, :, token], self.keys[page, :, :, :, token]):
            runs = stored[layers.start : layers.stop + times * len(layers)].unflatten(
                0, (-1, len(layers))
            )
            runs[1:] = runs[0]


@dataclass(frozen=True)
class Ragged:
    """Where the rows of a batch belong. All tensors are int32."""

    bounds: Tensor  # [spans + 1]: span i owns rows bounds[i] to bounds[i + 1]
    starts: Tensor  # [spans]: the position of each span's first row
    planes: Tensor  # [spans]: the KV layer at which each span's loop, prelude or coda begins
    tables: Tensor  # [spans, pages]: each span's pages, padded


@dataclass(frozen=True)
class Draws:
    """How to sample each row."""

    temperature: Tensor  # float32
    top_k: Tensor  # int64
    top_p: Tensor  # float32
    keys: Tensor  # int64, from `noise.key`


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Norm(Protocol):
    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """The RMS norm of each row of `x`, after adding `add` to `x` in place."""


class Attention(Protocol):
    def __call__(self, qkv: Tensor, layer: int) -> Tensor:
        """Rotate q and k, write k and v to their pages, and attend causally over those pages."""


class Kernels(Protocol):
    dtype: torch.dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepare an [out, in] weight, given in the type that it was stored in."""

    def norm(self, weight: Tensor, eps: float) -> Norm: ...

    def attention(self, pool: KVPool, ragged: Ragged, heads: int) -> Attention:
        """Plan one pass of a batch through the layers."""

    def gated(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, for rows that hold the two side by side."""

    def sample(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Each row's token by Gumbel-max, and the log-sum-exp of its float32 logits.

        Top-k, then top-p, each keep the fewest likeliest tokens that reach their bound, and all
        that tie with the last of them.
        """
