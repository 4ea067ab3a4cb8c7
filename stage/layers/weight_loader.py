"""Reads weights by name, and builds layers from them."""

import ctypes
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stage.api import SetupError
from stage.kernels.base import Embedding, Kernels, Linear, LinearKind, Norm, QKNorm

TensorSource = Callable[[str, tuple[int, ...]], Tensor]  # takes a name and the expected shape


class WeightLoader:
    """Builds a model's layers from named weights, and checksums all that it reads."""

    def __init__(self, source: TensorSource, kernels: Kernels) -> None:
        self.kernels = kernels
        self.checksum = 0
        self._source = source

    def tensor(self, name: str, *shape: int) -> Tensor:
        release_freed_memory()
        tensor = self._source(name, shape)
        self.checksum = zlib.crc32(tensor.view(torch.uint8).numpy().data, self.checksum)
        return tensor

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return self.kernels.norm(self.tensor(f"{name}.weight", width), eps)

    def qk_norm(self, names: tuple[str, str], head_dim: int, eps: float) -> QKNorm:
        weights = torch.stack([self.tensor(f"{name}.weight", head_dim) for name in names])
        return QKNorm(weights.to(self.kernels.device, torch.float32), eps)

    def embedding(self, name: str, vocab: int, width: int) -> Embedding:
        return self.kernels.embedding(self.tensor(f"{name}.weight", vocab, width))

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        kind: LinearKind = LinearKind.PLAIN,
        *,
        bias: bool = False,
    ) -> Linear:
        """Fuse the named linear layers into one matmul, with their outputs side by side."""
        weights = [self.tensor(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        biases = [self.tensor(f"{name}.bias", rows) for name, rows in outputs.items() if bias]
        return self.kernels.linear(torch.cat(weights), torch.cat(biases) if bias else None, kind)


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc would keep up to half the model's size."""
    with suppress(AttributeError):  # other C libraries have no malloc_trim
        ctypes.CDLL(None).malloc_trim(0)


def safetensors_weights(paths: list[Path]) -> TensorSource:
    files = {}
    for path in paths:
        try:
            file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise SetupError(f"cannot read {path} ({error}); download it again") from None
        files.update(dict.fromkeys(file.keys(), file))

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor: Tensor | None = files[name].get_tensor(name) if name in files else None
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has shape {list(tensor.shape)}"
            raise SetupError(
                f"the weight {name} {found}, but config.json implies {list(shape)}; "
                f"put matching files in {paths[0].parent}"
            )
        return tensor.clone()  # the file is mapped, and may change while we serve

    return read


def random_weights(dtype: torch.dtype) -> TensorSource:
    """Return a source of random weights, seeded by name so that every worker gets the same ones."""

    def make(name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if len(shape) == 1 and name.endswith(".weight"):
            return torch.ones(shape, dtype=dtype)
        bound = (3 / shape[-1]) ** 0.5  # so that a matmul's output has its input's variance
        return torch.empty(shape).uniform_(-bound, bound, generator=generator).to(dtype)

    return make
