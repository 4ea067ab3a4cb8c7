"""Where weights come from: safetensors files, their headers alone, or a random generator."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stage.api import SetupError

Shape = tuple[int, ...]
Rename = Callable[[str], str | None]  # to the name that the family reads, or None to skip a tensor

_FLOAT_TYPES = "F64", "F32", "BF16", "F16"


class TensorSource(Protocol):
    def has(self, name: str) -> bool:
        """Tell whether an optional tensor is there."""

    def read(self, name: str, shape: Shape) -> Tensor: ...

    def check_all_used(self) -> None: ...


class Headers:
    """This source checks what a model asks for against the headers. Its tensors have no values."""

    def __init__(self, headers: Mapping[str, tuple[str, Sequence[int]]], rename: Rename) -> None:
        self._headers = headers
        self._stored_names: dict[str, str] = {}
        self._unused = {stored for stored in headers if rename(stored)}
        for stored in sorted(self._unused):
            if (dtype := headers[stored][0]) not in _FLOAT_TYPES:
                raise SetupError(
                    f"the weight {stored} has the type {dtype}, and quantised weights are not "
                    "supported; choose the model's 16-bit checkpoint"
                )
            self._stored_names[rename(stored) or ""] = stored

    def has(self, name: str) -> bool:
        return name in self._stored_names

    def read(self, name: str, shape: Shape) -> Tensor:
        self._claim(name, shape)
        return torch.empty(shape, device="meta")

    def check_all_used(self) -> None:
        if self._unused:
            first, more = min(self._unused), len(self._unused) - 1
            raise SetupError(
                f"the weight {first}{f' (and {more} more)' if more else ''} has no place in the "
                "model that config.json describes; use the config that belongs to these weights, "
                "or remove what is surplus"
            )

    def _claim(self, name: str, shape: Shape) -> str:
        """Mark a tensor as used, and return its stored name."""
        stored = self._stored_names.get(name)
        if stored is None or tuple(found := self._headers[stored][1]) != shape:
            problem = "is missing" if stored is None else f"has shape {list(found)}"
            raise SetupError(
                f"the weight {stored or name} {problem}, but config.json implies {list(shape)}; "
                "use the config that belongs to these weights"
            )
        self._unused.discard(stored)
        return stored


class SafetensorsFiles(Headers):
    """Each tensor is read when it is asked for. A mapped file would count as memory once more."""

    def __init__(self, paths: Sequence[Path], rename: Rename) -> None:
        self._files: dict[str, tuple[Any, Path]] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {path} ({error}); download it again") from None
            for name in file.keys():  # noqa: SIM118, since the file is no dict
                if (other := self._files.setdefault(name, (file, path))[1]) != path:
                    raise SetupError(f"the weight {name} is in {other} and in {path}; keep one")
        slices = {name: file.get_slice(name) for name, (file, _) in self._files.items()}
        super().__init__({n: (s.get_dtype(), s.get_shape()) for n, s in slices.items()}, rename)

    def read(self, name: str, shape: Shape) -> Tensor:
        stored = self._claim(name, shape)
        tensor: Tensor = self._files[stored][0].get_tensor(stored)
        return tensor


class RandomWeights:
    """These weights are seeded by name, so that every worker gets the same ones."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: Shape) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if len(shape) == 1 and name.endswith(".weight"):
            return torch.ones(shape, dtype=self._dtype)
        bound = (3 / shape[-1]) ** 0.5  # so that a matmul's output has its input's variance
        return torch.empty(shape).uniform_(-bound, bound, generator=generator).to(self._dtype)

    def check_all_used(self) -> None:
        """Do nothing, since a weight is made only when it is asked for."""
