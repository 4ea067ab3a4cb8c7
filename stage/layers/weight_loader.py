"""Builds layers from named weights."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stage.collectives import SINGLE_RANK, Collectives
from stage.kernels.base import Embedding, Kernels, Linear, LinearKind, Norm, QKNorm
from stage.kernels.quantization import LazyWeight, Weight, row_blocks, widened
from stage.layers.adapters import AdaptedLayers, Projection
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
        adapted: AdaptedLayers | None = None,
    ) -> None:
        super().__init__(source, stored_as, quantization, collectives.partition)
        self.kernels, self.ranks = kernels, TensorParallel(collectives, kernels)
        self.adapted = adapted

    def finish(self) -> None:
        """Refuse any tensor that the model has not read, and free what loading left behind."""
        if isinstance(self._source, Headers):
            self._source.check_all_used()
        release_freed_memory()

    def norm(self, name: str, width: int, eps: float, offset: float = 0) -> Norm:
        """Build a norm that multiplies by its weight plus `offset`."""
        return self.kernels.norm(self.tensor(f"{name}.weight", width).float() + offset, eps)

    def keep(self, values: Tensor) -> Tensor:
        """Return small weights as kernels take them: in float32, and in their `WeightMemory`."""
        return self.kernels.memory.keep(values, torch.float32)

    def vector(self, name: str, length: int, own: Tensor | slice = slice(None)) -> Tensor:
        """Read a small weight, and keep these of its elements."""
        return self.keep(self.tensor(name, length)[own])

    def qk_norm(self, names: tuple[str, str], order: Tensor, eps: float, offset: float) -> QKNorm:
        weights = torch.stack([self.tensor(f"{name}.weight", len(order))[order] for name in names])
        return QKNorm(self.keep(weights.float() + offset), eps)

    def linear(
        self,
        parts: Sequence[Weight],
        projections: Sequence[Projection],
        bias: Tensor | None = None,
        kind: LinearKind = LinearKind.PLAIN,
    ) -> Linear:
        """Build a layer from what `fused` returned, which holds these projections."""
        if not (self.adapted and self.adapted.takes(projections[0].name)):
            return build_linear(self.kernels, parts, bias, kind)
        plain = build_linear(
            self.kernels, parts, bias, LinearKind.PLAIN if kind.has_activation else kind
        )
        return self.adapted.wrap(plain, projections, kind)

    def head_linear(self, weights: Sequence[Weight], heads: Sequence[Projection]) -> Linear:
        linear = self.kernels.head_linear(weights)
        if self.adapted and self.adapted.takes(heads[0].name):
            return self.adapted.wrap_heads(linear, heads)
        return linear

    def gate(
        self, name: str, outputs: int, inputs: int, bias: bool = False, is_float32: bool = False
    ) -> Linear:
        """Build a small layer that chooses or weighs experts. It is whole and is never rounded."""
        weight, whole = self.stored_matrix(name, outputs, inputs, bias), (name, outputs, inputs)
        if not is_float32:
            own_bias = self.tensor(f"{name}.bias", outputs) if bias else None
            return self.linear([weight], [Projection(*whole)], own_bias)
        linear = self.kernels.float32_linear(weight)
        if self.adapted and self.adapted.takes(name):
            return self.adapted.wrap(linear, [Projection(*whole)], LinearKind.PLAIN)
        return linear

    def embedding_and_head(
        self, name: str, vocab: int, width: int, is_tied: bool
    ) -> tuple[Embedding, Linear]:
        """Build both, split by vocabulary. A stored head that differs wins over `is_tied`."""

        own, head = self.ranks.vocab_rows(vocab), None
        name = HEAD if is_tied and self.has_matrix(HEAD) and not self.has_matrix(name) else name
        table = self.table(name, vocab, width, own)
        if is_tied and name != HEAD and self.has_matrix(HEAD):
            is_tied = self._are_tied(table, head := self.table(HEAD, vocab, width, own))
        if is_tied:
            read = table.read
            table = LazyWeight(own, lambda rows: self.as_head(read(rows)))
        embedding = self.ranks.whole_embedding(self.kernels.embedding(table), vocab)
        if is_tied:
            return embedding, embedding
        del table  # so that an untied model never holds both
        head = head or self.table(HEAD, vocab, width, own)
        lm_head = self.kernels.linear(self.as_head(head[:]), None, LinearKind.PLAIN)
        return embedding, self.ranks.whole_head(lm_head, vocab)

    def _are_tied(self, table: LazyWeight, head: LazyWeight) -> bool:
        if not (isinstance(row := table[:1], Tensor) and isinstance(head[:1], Tensor)):
            return False  # quantising either has made them differ
        pairs = ((table[rows], head[rows]) for rows in row_blocks(len(table)))
        if row.is_meta or self.ranks.on_all(
            all(torch.equal(*map(widened, each)) for each in pairs)
        ):
            return True
        log.warning(
            "config.json ties the head to the embedding, but %s.weight differs; using it", HEAD
        )
        return False

    def replicated(self, name: str, outputs: int, inputs: int) -> Linear:
        """Build a layer that every rank holds whole."""
        return self.linear(
            [self.matrix(name, outputs, inputs)], [Projection(name, outputs, inputs)]
        )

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
        whole = name, sum(counts) * head_dim, inputs
        weight, bias = self.matrix(*whole, rows=rows), None if bias is None else bias[rows]
        return self.linear([weight], [Projection(*whole, rows)], bias)

    def split_by_output(
        self, outputs: Mapping[str, tuple[int, Tensor]], inputs: int, kind: LinearKind, bias: bool
    ) -> Linear:
        """Build one layer from the named ones, given each one's outputs and this rank's of them."""
        named = outputs.items()
        parts = fused([self.matrix(name, count, inputs, bias, own) for name, (count, own) in named])
        biases = [self.tensor(f"{name}.bias", count)[own] for name, (count, own) in named if bias]
        projections = [Projection(name, count, inputs, own) for name, (count, own) in named]
        return self.linear(parts, projections, torch.cat(biases) if bias else None, kind)

    def split_by_input(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        """Build the layer that takes this rank's heads, and gives the whole output of a branch."""

        def build(columns: Weight, own: Tensor) -> Linear:
            return self.branch_end(columns, Projection(name, outputs, inputs, columns=own), bias)

        return self.ranks.after_heads(self.matrix(name, outputs, inputs, bias), build)

    def branch_end(self, columns: Weight, projection: Projection, has_bias: bool) -> Linear:
        """Build the layer that ends a branch from this rank's columns of a weight."""
        bias = None
        if has_bias:
            bias = self.ranks.added_once(self.tensor(f"{projection.name}.bias", len(columns)))
        return self.ranks.summed(self.linear([columns], [projection], bias, LinearKind.BRANCH))
