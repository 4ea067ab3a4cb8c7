"""Builds layers from named weights."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from stage.collectives import SINGLE_RANK, Collectives
from stage.kernels.base import Embedding, Kernels, Linear, LinearKind, Norm, QKNorm
from stage.kernels.quantization import Weight, select_rows
from stage.layers.fusion import build_linear, fused
from stage.layers.tensor_parallel import TensorParallel
from stage.loading.quantized.base import QuantFormat
from stage.loading.tensors import Headers, TensorSource
from stage.loading.weight_reader import HEAD, WeightReader, release_freed_memory

log = logging.getLogger(__name__)


class WeightLoader(WeightReader):
    """The loader builds layers, which work alike whether their weights are quantised or split."""

    def __init__(
        self,
        source: TensorSource,
        kernels: Kernels,
        stored_as: QuantFormat | None = None,
        quantization: str | None = None,
        collectives: Collectives = SINGLE_RANK,
    ) -> None:
        super().__init__(source, stored_as, quantization, collectives.partition)
        self.kernels, self.ranks = kernels, TensorParallel(collectives, kernels)

    def finish(self) -> None:
        """Refuse any tensor that the model has not read, and free what loading left behind."""
        if isinstance(self._source, Headers):
            self._source.check_all_used()
        release_freed_memory()

    def norm(self, name: str, width: int, eps: float, offset: float = 0) -> Norm:
        """Build a norm that multiplies by its weight plus `offset`."""
        return self.kernels.norm(self.tensor(f"{name}.weight", width).float() + offset, eps)

    def vector(self, name: str, length: int) -> Tensor:
        """Return a small weight as kernels take it: in float32, and on their device."""
        return self.tensor(name, length).to(self.kernels.device, torch.float32, copy=True)

    def qk_norm(self, names: tuple[str, str], order: Tensor, eps: float, offset: float) -> QKNorm:
        weights = torch.stack([self.tensor(f"{name}.weight", len(order))[order] for name in names])
        return QKNorm(weights.to(self.kernels.device, torch.float32) + offset, eps)

    def embedding_and_head(
        self, name: str, vocab: int, width: int, is_tied: bool
    ) -> tuple[Embedding, Linear]:
        """Build both, split by vocabulary. A stored head that differs wins over `is_tied`."""

        def own_rows(name: str) -> Weight:
            return select_rows(self.stored_matrix(name, vocab, width), self.ranks.vocab_rows(vocab))

        head = None
        name = HEAD if is_tied and self.has_matrix(HEAD) and not self.has_matrix(name) else name
        table = own_rows(name)
        if is_tied and name != HEAD and self.has_matrix(HEAD):
            head = own_rows(HEAD)
            if not (isinstance(table, Tensor) and isinstance(head, Tensor)):
                is_tied = False  # quantising either has made them differ
            elif not (is_tied := head.is_meta or self.ranks.on_all(torch.equal(table, head))):
                log.warning(
                    "config.json ties the head to the embedding, but %s.weight differs; using it",
                    HEAD,
                )
        embedding = self.kernels.embedding(self.as_head(table) if is_tied else table)
        embedding = self.ranks.whole_embedding(embedding, vocab)
        if is_tied:
            return embedding, embedding
        del table  # so that an untied model never holds both
        head = self.as_head(own_rows(HEAD) if head is None else head)
        lm_head = self.kernels.linear(head, None, LinearKind.PLAIN)
        return embedding, self.ranks.whole_head(lm_head, vocab)

    def replicated(self, name: str, outputs: int, inputs: int) -> Linear:
        """Build a layer that every rank holds whole."""
        return self.kernels.linear(self.matrix(name, outputs, inputs), None, LinearKind.PLAIN)

    def split_by_heads(
        self, heads: Mapping[str, tuple[int, Tensor]], inputs: int, bias: bool
    ) -> Linear:
        """Build one layer from the named ones, given each one's heads and the order within a head.

        It gives this rank's heads of each, side by side.
        """
        outputs = {
            name: (count * len(order), self.ranks.own_heads(count, order))
            for name, (count, order) in heads.items()
        }
        return self.split_by_output(outputs, inputs, LinearKind.PLAIN, bias)

    def split_fused_qkv(
        self,
        name: str,
        heads: tuple[int, int],
        element_order: Tensor,
        inputs: int,
        bias: Tensor | None = None,
    ) -> Linear:
        """Build this rank's heads from one weight of q, k and v. Reorder each head of q and k."""
        counts, head_dim = (*heads, heads[1]), len(element_order)
        rows = self.ranks.head_rows(counts, head_dim)
        rotated = rows.view(-1, head_dim)[: -len(self.ranks.partition.of(heads[1]))]
        rotated[:] = rotated[:, element_order]
        weight = self.matrix(name, sum(counts) * head_dim, inputs, rows=rows)
        return self.kernels.linear(weight, None if bias is None else bias[rows], LinearKind.PLAIN)

    def split_by_output(
        self, outputs: Mapping[str, tuple[int, Tensor]], inputs: int, kind: LinearKind, bias: bool
    ) -> Linear:
        """Build one layer from the named ones, given each one's outputs and this rank's of them."""
        named = outputs.items()
        parts = fused([self.matrix(name, count, inputs, bias, own) for name, (count, own) in named])
        biases = [self.tensor(f"{name}.bias", count)[own] for name, (count, own) in named if bias]
        return build_linear(self.kernels, parts, torch.cat(biases) if bias else None, kind)

    def split_by_input(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        """Build the layer that takes this rank's heads, and gives the whole output of a branch."""
        weight = self.matrix(name, outputs, inputs, bias)
        return self.ranks.after_heads(
            weight, self.tensor(f"{name}.bias", outputs) if bias else None
        )
