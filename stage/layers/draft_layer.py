"""A checkpoint's layer for multi-token prediction (MTP), from which drafts come.

From a token and the hidden state before it, the layer gives a hidden state that predicts the next
token. Its KV lies at that token's position, so a page depends only on its own tokens.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stage.kernels.base import Attention, Branch, Norm
from stage.layers.weight_loader import WeightLoader


class DraftNames(NamedTuple):
    """The names under which a family stores what surrounds the layer."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


class Layer(Protocol):
    before_attention: Norm
    before_mlp: Norm

    def attend(self, x: Tensor, attention: Attention) -> Branch: ...

    def mlp(self, x: Tensor) -> Branch: ...


class DraftLayer:
    def __init__(
        self,
        weights: WeightLoader,
        names: DraftNames,
        layer: Layer,
        hidden: int,
        eps: float,
        norm_offset: float,
    ) -> None:
        self._embedding_norm, self._hidden_norm, self._final_norm = (
            weights.norm(name, hidden, eps, norm_offset)
            for name in (names.embedding_norm, names.hidden_norm, names.final_norm)
        )
        self._projection = weights.replicated(names.projection, hidden, 2 * hidden)
        self._layer = layer

    def attend(
        self, embedded: Tensor, previous: Tensor, attention: Attention
    ) -> tuple[Tensor, Branch]:
        """Run the layer as far as its KV needs, and return the residual and the last branch."""
        joined = torch.cat([self._embedding_norm(embedded), self._hidden_norm(previous)], dim=1)
        state = self._projection(joined).float()
        return state, self._layer.attend(self._layer.before_attention(state), attention)

    def __call__(self, embedded: Tensor, previous: Tensor, attention: Attention) -> Tensor:
        state, branch = self.attend(embedded, previous, attention)
        branch = self._layer.mlp(self._layer.before_mlp(state, add=branch))
        return self._final_norm(state, add=branch).float()
