"""Where weights come from: safetensors files, their headers alone, or a random generator."""

import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stage.api import SetupError

Shape = tuple[int, ...]
Rename = Callable[[str], str | None]  # to the name that the family reads, or None to skip a tensor

FLOAT_TYPES = "F64", "F32", "BF16", "F16"


class Headers:
    """This source checks what a model asks for against the headers. Its tensors have no values."""

    def __init__(self, headers: Mapping[str, tuple[str, Sequence[int]]], rename: Rename) -> None:
        self._headers = headers
        self._unused = {stored for stored in headers if rename(stored)}
        self._stored_names = {rename(stored) or "": stored for stored in sorted(self._unused)}

    def has(self, name: str) -> bool:
        return name in self._stored_names

    def allow_unused(self, prefix: str, forgets: bool) -> None:
        """Let the tensors whose names begin so stay unread. With `forgets`, none can be read."""
        for name in [name for name in self._stored_names if name.startswith(prefix)]:
            self._unused.discard(self._stored_names[name])
            if forgets:
                del self._stored_names[name]

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def header(self, name: str) -> tuple[str, Shape] | None:
        """Return a tensor's type, as safetensors spells it, and its shape."""
        if not self.has(name):
            return None
        dtype, shape = self._headers[self._stored_names[name]]
        return dtype, tuple(shape)

    def sizes(self, plain: int) -> dict[str, int]:
        """Return each tensor's bytes as stored, except that a plain weight has `plain` for each."""
        sizes = {}
        for name, stored in self._stored_names.items():
            dtype, shape = self._headers[stored]
            is_plain = dtype in FLOAT_TYPES and "scale" not in name
            bits = int(digits[0]) if (digits := re.search(r"\d+", dtype)) else 8
            sizes[name] = math.prod(shape) * (8 * plain if is_plain else bits) // 8
        return sizes

    def read(self, name: str, shape: Shape, rows: slice | None = None) -> Tensor:
        header, stored = self.header(name), self.stored_name(name)
        if header and header[0] not in FLOAT_TYPES:
            raise SetupError(
                f"the weight {stored} has the type {header[0]}, but config.json does not say that "
                "it is quantised; use the config that belongs to these weights"
            )
        if not header or header[1] != shape:
            problem = f"has shape {list(header[1])}" if header else "is missing"
            raise SetupError(
                f"the weight {stored} {problem}, but config.json implies {list(shape)}; "
                "use the config that belongs to these weights"
            )
        return self.take(name, rows)

    def take(self, name: str, rows: slice | None = None) -> Tensor:
        """Return a tensor whose header the caller has checked, and mark it as used."""
        self._unused.discard(stored := self._stored_names[name])
        return self._load(stored, rows)

    def check_all_used(self) -> None:
        if self._unused:
            first, more = min(self._unused), len(self._unused) - 1
            raise SetupError(
                f"the weight {first}{f' (and {more} more)' if more else ''} has no place in the "
                "model that config.json describes; use the config that belongs to these weights, "
                "or remove what is surplus"
            )

    def _load(self, stored: str, rows: slice | None) -> Tensor:
        return torch.empty(tuple(self._headers[stored][1]), device="meta")[rows or ...]


class SafetensorsFiles(Headers):
    """Each tensor is read when it is asked for. A mapped file would count as memory once more.

    Where only some rows or a rank's slice are wanted, the tensor is mapped by itself, and only
    while it is used. Then just the pages of that part are read.
    """

    def __init__(self, paths: Sequence[Path], rename: Rename, is_sliced: bool = False) -> None:
        self._is_sliced = is_sliced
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

    def _load(self, stored: str, rows: slice | None) -> Tensor:
        file, path = self._files[stored]
        file = safe_open(path, "pt") if self._is_sliced or rows else file
        tensor: Tensor = file.get_tensor(stored)
        return tensor[rows] if rows else tensor


class FiniteFiles(SafetensorsFiles):
    """This source refuses a tensor that is not finite, or would not be in the type that it gets."""

    def __init__(self, paths: Sequence[Path], rename: Rename, dtype: torch.dtype) -> None:
        super().__init__(paths, rename)
        self._dtype = dtype

    def _load(self, stored: str, rows: slice | None) -> Tensor:
        tensor = super()._load(stored, rows)
        if self._headers[stored][0] in FLOAT_TYPES and tensor.numel():
            extremes = torch.stack(tensor.aminmax())
            if not extremes.isfinite().all():
                raise SetupError(f"the weight {stored} holds NaN or infinity")
            if stored.endswith(".weight") and not extremes.to(self._dtype).isfinite().all():
                raise SetupError(f"the weight {stored} is too large for {self._dtype}")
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


TensorSource = Headers | RandomWeights
