"""Builds layers from named weights."""

import ctypes
import logging
import zlib
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from stage.kernels.base import Embedding, Kernels, Linear, LinearKind, Norm, QKNorm
from stage.loading.tensors import TensorSource

log = logging.getLogger(__name__)

_HEAD = "lm_head.weight"


class WeightLoader:
    """Builds a model's layers from named weights, and checksums all that it reads."""

    def __init__(self, source: TensorSource, kernels: Kernels) -> None:
        self.kernels, self.has = kernels, source.has
        self.checksum = 0
        self._source = source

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

    def embedding_and_head(
        self, name: str, vocab: int, width: int, is_tied: bool
    ) -> tuple[Embedding, Linear]:
        """Build both. A stored head that differs from the embedding wins over `is_tied`."""
        name = _HEAD if is_tied and self.has(_HEAD) and not self.has(name) else name
        table = self.tensor(name, vocab, width)
        embedding = self.kernels.embedding(table)
        if is_tied and not self.has(_HEAD):
            return embedding, embedding
        stored = table if is_tied else None
        del table  # so that an untied model never holds both
        head = self.tensor(_HEAD, vocab, width)
        if stored is not None and not stored.is_meta:
            if torch.equal(stored, head):
                return embedding, embedding
            log.warning(
                "config.json ties the head to the embedding, but %s differs; using it", _HEAD
            )
        del stored
        return embedding, self.kernels.linear(head, None, LinearKind.PLAIN)

    def fused(
        self, outputs: Mapping[str, int], inputs: int, bias: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias of the named linear layers, with outputs side by side."""
        weights = [self.tensor(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        biases = [self.tensor(f"{name}.bias", rows) for name, rows in outputs.items() if bias]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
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
