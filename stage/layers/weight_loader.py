"""Reading weights by name, and turning them into operations."""

import ctypes
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stage.api import SetupError
from stage.kernels.base import Embedding, Kernels, Linear, Norm

TensorSource = Callable[[str, tuple[int, ...]], Tensor]  # a tensor, by name and expected shape


class WeightLoader:
    """What a model is built from. It keeps a checksum of all that the model has read."""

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

    def embedding(self, name: str, vocab: int, width: int) -> Embedding:
        return self.kernels.embedding(self.tensor(f"{name}.weight", vocab, width))

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Linear:
        """One matmul for the named layers, with their outputs side by side."""
        weights = [self.tensor(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        biases = [self.tensor(f"{name}.bias", rows) for name, rows in outputs.items() if bias]
        return self.kernels.linear(torch.cat(weights), torch.cat(biases) if bias else None)


def release_freed_memory() -> None:
    """Packing leaves holes in the heap that add up to half the model, and glibc keeps them."""
    with suppress(AttributeError):  # another C library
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
    """Random weights, seeded by name so that every worker makes the same ones."""

    def make(name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if len(shape) == 1 and name.endswith(".weight"):
            return torch.ones(shape, dtype=dtype)
        bound = (3 / shape[-1]) ** 0.5  # keeps the variance of a matmul's input
        return torch.empty(shape).uniform_(-bound, bound, generator=generator).to(dtype)

    return make
