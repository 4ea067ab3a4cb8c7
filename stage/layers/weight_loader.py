"""Builds layers from named weights."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from stage.kernels.base import Embedding, Kernels, Linear, LinearKind, Norm, QKNorm
from stage.layers.fusion import build_linear, fused
from stage.loading.quantized.base import Format
from stage.loading.tensors import TensorSource
from stage.loading.weight_reader import HEAD, WeightReader, release_freed_memory

log = logging.getLogger(__name__)


class WeightLoader(WeightReader):
    """Builds a model's layers, which work alike whether or not their weights are quantised."""

    def __init__(
        self,
        source: TensorSource,
        kernels: Kernels,
        stored_as: Format | None = None,
        quantization: str | None = None,
    ) -> None:
        super().__init__(source, stored_as, quantization)
        self.kernels = kernels

    def finish(self) -> None:
        """Refuse any tensor that the model has not read, and free what loading left behind."""
        self._source.check_all_used()
        release_freed_memory()

    def norm(self, name: str, width: int, eps: float, offset: float = 0) -> Norm:
        """Build a norm that multiplies by its weight plus `offset`."""
        return self.kernels.norm(self.tensor(f"{name}.weight", width).float() + offset, eps)

    def qk_norm(self, names: tuple[str, str], head_dim: int, eps: float, offset: float) -> QKNorm:
        weights = torch.stack([self.tensor(f"{name}.weight", head_dim) for name in names])
        return QKNorm(weights.to(self.kernels.device, torch.float32) + offset, eps)

    def embedding_and_head(
        self, name: str, vocab: int, width: int, is_tied: bool
    ) -> tuple[Embedding, Linear]:
        """Build both. A stored head that differs from the embedding wins over `is_tied`."""
        head = None
        name = HEAD if is_tied and self.has_matrix(HEAD) and not self.has_matrix(name) else name
        table = self.stored_matrix(name, vocab, width)
        if is_tied and name != HEAD and self.has_matrix(HEAD):
            head = self.stored_matrix(HEAD, vocab, width)
            if not (isinstance(table, Tensor) and isinstance(head, Tensor)):
                is_tied = False  # quantising either has made them differ
            elif not (is_tied := head.is_meta or torch.equal(table, head)):
                log.warning(
                    "config.json ties the head to the embedding, but %s.weight differs; using it",
                    HEAD,
                )
        embedding = self.kernels.embedding(self.as_head(table) if is_tied else table)
        if is_tied:
            return embedding, embedding
        del table  # so that an untied model never holds both
        head = self.as_head(self.stored_matrix(HEAD, vocab, width) if head is None else head)
        return embedding, self.kernels.linear(head, None, LinearKind.PLAIN)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        kind: LinearKind = LinearKind.PLAIN,
        *,
        bias: bool = False,
    ) -> Linear:
        """Build one layer from the named ones, with their outputs side by side."""
        parts = fused([self.matrix(name, rows, inputs, bias) for name, rows in outputs.items()])
        biases = [self.tensor(f"{name}.bias", rows) for name, rows in outputs.items() if bias]
        return build_linear(self.kernels, parts, torch.cat(biases) if bias else None, kind)
