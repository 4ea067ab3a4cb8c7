"""Cuts weights into one rank's slices, and joins the ranks' results, so that layers act as whole.

A weight that is split *by output* gives each rank some of the outputs. The next weight is split *by
input*, so each rank computes a part of the sum from those, and one all-reduce adds the parts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from stage.collectives import Collectives
from stage.kernels.base import Embedding, Kernels, Linear
from stage.kernels.quantization import QuantizedWeight, Weight


class TensorParallel:
    """At degree 1, each method gives back the whole weight or the layer itself."""

    def __init__(self, collectives: Collectives, kernels: Kernels) -> None:
        self.partition = collectives.partition
        self._collectives, self._kernels = collectives, kernels

    def head_rows(self, heads: Sequence[int], head_dim: int) -> Tensor:
        """Return this rank's rows of a weight that stores several groups of heads end to end."""
        firsts = accumulate(heads, initial=0)
        own = [
            first + h for first, n in zip(firsts, heads, strict=False) for h in self.partition.of(n)
        ]
        return torch.arange(sum(heads) * head_dim).view(-1, head_dim)[own].flatten()

    def own_heads(self, heads: int, element_order: Tensor) -> Tensor:
        """Return this rank's rows of a weight of heads, with each head's rows in this order."""
        head_dim = len(element_order)
        return self.head_rows([heads], head_dim).view(-1, head_dim)[:, element_order].flatten()

    def vocab_rows(self, vocab: int) -> range:
        width = self.partition.padded_width(vocab)
        return range(first := _first_token(self.partition.rank, width, vocab), first + width)

    def slice_inputs(self, weight: Weight) -> tuple[Weight, Tensor]:
        """Return this rank's columns of a weight, and the inputs that they multiply.

        Those are a run of neighbours, unless a quantised weight has sorted its inputs into groups.
        """
        own = self.partition.of(weight.shape[1])
        inputs = torch.arange(own.start, own.stop)
        if self.partition.degree == 1:
            return weight, inputs
        if isinstance(weight, Tensor):
            return weight[:, own.start : own.stop].clone(), inputs
        order = weight.input_order
        return weight.columns(own), inputs if order is None else order[inputs].long()

    def added_once(self, bias: Tensor) -> Tensor:
        """Return this rank's part of the bias of a sum over ranks. Rank 0 has all of it."""
        return torch.zeros_like(bias) if self.partition.rank else bias

    def norm_across(self, own_weight: Tensor, eps: float) -> Linear:
        """Build an RMS norm of rows of which each rank has as many elements, which may repeat."""
        kernels, degree = self._kernels, self.partition.degree
        if degree == 1:
            norm = kernels.norm(own_weight, eps)
            return lambda x: norm(x.contiguous())
        weight = kernels.memory.keep(own_weight, torch.float32)

        def across(x: Tensor) -> Tensor:
            squares = self.all_reduce(x.float().square().mean(dim=1, keepdim=True))
            return (x * (squares / degree + eps).rsqrt() * weight).to(kernels.dtype)

        return across

    def after_heads(self, weight: Weight, build: Callable[[Weight, Tensor], Linear]) -> Linear:
        """Build a layer for this rank's heads, by `build` from what `slice_inputs` returns."""
        columns, inputs = self.slice_inputs(weight)
        linear = build(columns, inputs)
        is_sorted = isinstance(weight, QuantizedWeight) and weight.input_order is not None
        if self.partition.degree == 1 or not is_sorted:
            return linear
        inputs = self._kernels.memory.keep(inputs)  # they come from the heads of every rank
        return lambda x: linear(torch.cat(self.gathered(x), dim=1).index_select(1, inputs))

    def summed(self, layer: Linear) -> Linear:
        def summed(x: Tensor) -> Tensor:
            out = layer(x)
            if out.ndim == 3:  # the kernel has left this rank's own sum in parts
                out = out.sum(dim=0).to(x.dtype)
            return self.all_reduce(out)

        return layer if self.partition.degree == 1 else summed

    def whole_embedding(self, own: Embedding, vocab: int) -> Embedding:
        return own if self.partition.degree == 1 else _SplitEmbedding(self, own, vocab)

    def whole_head(self, own: Linear, vocab: int) -> Linear:
        return own if self.partition.degree == 1 else lambda x: self.whole_logits(own(x), vocab)

    def whole_logits(self, own: Tensor, vocab: int) -> Tensor:
        """Give every rank all the logits, so that each samples the same token."""
        width, parts = own.shape[1], enumerate(self.gathered(own))
        return torch.cat([x[:, r * width - _first_token(r, width, vocab) :] for r, x in parts], 1)

    def on_all(self, condition: bool) -> bool:
        """Tell whether something that each rank has found in its own slice holds for all."""
        return all(holds for (holds,) in self._collectives.exchange([condition]))

    def all_reduce(self, x: Tensor) -> Tensor:
        self._kernels.communicate(self._collectives.all_reduce, x)
        return x

    def gathered(self, x: Tensor) -> tuple[Tensor, ...]:
        out = torch.empty(self.partition.degree, *x.shape, dtype=x.dtype, device=x.device)
        self._kernels.communicate(self._collectives.all_gather, out, x)
        return out.unbind()


@dataclass(frozen=True)
class _SplitEmbedding:
    ranks: TensorParallel
    own: Embedding
    vocab: int

    def __call__(self, x: Tensor, /) -> Tensor:
        return self.ranks.whole_logits(self.own(x), self.vocab)

    def lookup(self, tokens: Tensor) -> Tensor:
        rank, width = self.ranks.partition.rank, self.ranks.partition.padded_width(self.vocab)
        rows = (tokens - _first_token(rank, width, self.vocab)).clamp(0, width - 1)
        is_own = tokens // width == rank
        return self.ranks.all_reduce(self.own.lookup(rows).where(is_own[:, None], 0))


def _first_token(rank: int, width: int, vocab: int) -> int:
    """Return a rank's first token id. An uneven last share overlaps the one before it."""
    return min(rank * width, vocab - width)
