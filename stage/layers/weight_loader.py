"""Builds layers from named weights."""

import ctypes
import logging
import zlib
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from stage.kernels.base import Embedding, Kernels, Linear, LinearKind, Norm, QKNorm
from stage.kernels.quantization import Weight
from stage.layers.fusion import fuse
from stage.loading.quantized.rounding import round_weight
from stage.loading.tensors import TensorSource

log = logging.getLogger(__name__)

_HEAD = "lm_head.weight"


class WeightLoader:
    """Builds a model's layers from named weights, and checksums all that it reads."""

    def __init__(
        self, source: TensorSource, kernels: Kernels, rounding: torch.dtype | None = None
    ) -> None:
        self.kernels, self.has = kernels, source.has
        self.checksum = 0
        self._source, self._rounding = source, rounding

    def tensor(self, name: str, *shape: int) -> Tensor:
        release_freed_memory()
        tensor = self._source.read(name, shape)
        if not tensor.is_meta:
            self.checksum = zlib.crc32(tensor.view(torch.uint8).numpy().data, self.checksum)
        return tensor

    def norm(self, name: str, width: int, eps: float, offset: float = 0) -> Norm:
        """Build a norm that multiplies by its weight plus `offset`."""
        return self.kernels.norm(self.tensor(f"{name}.weight", width).float() + offset, eps)

    def qk_norm(self, names: tuple[str, str], head_dim: int, eps: float, offset: float) -> QKNorm:
        weights = torch.stack([self.tensor(f"{name}.weight", head_dim) for name in names])
        return QKNorm(weights.to(self.kernels.device, torch.float32) + offset, eps)

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """Return the weight of a linear layer."""
        return self.rounded(self.tensor(f"{name}.weight", outputs, inputs))

    def rounded(self, weight: Tensor) -> Weight:
        return round_weight(weight, self._rounding) if self._rounding else weight

    def embedding_and_head(
        self, name: str, vocab: int, width: int, is_tied: bool
    ) -> tuple[Embedding, Linear]:
        """Build both. A stored head that differs from the embedding wins over `is_tied`."""
        name = _HEAD if is_tied and self.has(_HEAD) and not self.has(name) else name
        table = self.tensor(name, vocab, width)
        if is_tied and self.has(_HEAD) and name != _HEAD:
            head = self._source.read(_HEAD, (vocab, width))
            if not (is_tied := head.is_meta or torch.equal(table, head)):
                log.warning(
                    "config.json ties the head to the embedding, but %s differs; using it", _HEAD
                )
            del head
        embedding = self.kernels.embedding(self._rounded_head(table) if is_tied else table)
        if is_tied:
            return embedding, embedding
        del table  # so that an untied model never holds both
        weight = self._rounded_head(self.tensor(_HEAD, vocab, width))
        return embedding, self.kernels.linear(weight, None, LinearKind.PLAIN)

    def _rounded_head(self, weight: Tensor) -> Weight:
        """Round the LM head to int8 in either mode, since FP8 costs it more perplexity."""
        return round_weight(weight, torch.int8) if self._rounding else weight

    def fused(
        self, outputs: Mapping[str, int], inputs: int, bias: bool = False
    ) -> tuple[Weight, Tensor | None]:
        """Return the weight and the bias of the named linear layers, with outputs side by side."""
        weight = fuse([self.matrix(name, rows, inputs) for name, rows in outputs.items()])
        biases = [self.tensor(f"{name}.bias", rows) for name, rows in outputs.items() if bias]
        return weight, torch.cat(biases) if bias else None

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        kind: LinearKind = LinearKind.PLAIN,
        *,
        bias: bool = False,
    ) -> Linear:
        return self.kernels.linear(*self.fused(outputs, inputs, bias), kind)


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc would keep up to half the model's size."""
    with suppress(AttributeError):  # other C libraries have no malloc_trim
        ctypes.CDLL(None).malloc_trim(0)
