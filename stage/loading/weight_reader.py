"""Reads named weights, whether they are plain, stored quantised or to be rounded now."""

import ctypes
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from stage.api import SetupError
from stage.collectives import Partition
from stage.kernels.quantization import (
    EIGHT_BIT_TYPES,
    GROUP_MULTIPLE,
    LazyWeight,
    Weight,
    select_rows,
)
from stage.loading.quantized.base import ALL, QuantFormat
from stage.loading.quantized.rounding import imitate, round_weight
from stage.loading.quantized.stored import StoredLayer
from stage.loading.tensors import FLOAT_TYPES, Headers, SafetensorsFiles, TensorSource

HEAD = "lm_head"
CHECKSUMS = 2**63  # the number of them, so that ranks can exchange one as an int64

_PACKED = ".qweight", ".weight_packed", "_blocks"
_VALUES = *_PACKED, ".weight", ""  # what may follow the name of a layer, or that of a stack
_CHECKSUM_BLOCK = 2**19  # elements, as near as whole rows allow
_SIDE = 4096  # of the weight by which the size of random ones is estimated
_IN_A_LAYER = re.compile(r"(?!vision\.).*\.\d+\.")


class ParameterBytes(NamedTuple):
    """The mean bytes that a parameter takes in memory, with its share of any scales."""

    layers: float
    head: float
    table: float  # of the embedding, unless that is the head


class WeightReader:
    """A weight reader finds a model's weights by their names.

    Each rank checksums its share of every tensor. The shares add up to one number at any degree.
    """

    def __init__(
        self,
        source: TensorSource,
        stored_as: QuantFormat | None,
        quantization: str | None,
        partition: Partition,
    ) -> None:
        self.has, self.checksum = source.has, 0
        self._source, self._partition = source, partition
        self._format = stored_as if stored_as and stored_as.schemes else None
        self._rounding = None if self._format else EIGHT_BIT_TYPES.get(quantization or "")
        self.weight_type = quantization or "unquantised"
        if self._format:
            kind, name = self._format.kind, self._format.name
            self.weight_type = kind if kind == name else f"{kind} ({name})"
            if quantization not in (None, self._format.kind):
                raise SetupError(
                    f"--quantization {quantization} cannot apply to weights that are stored as "
                    f"{self.weight_type}; leave it out, or choose the model's 16-bit checkpoint"
                )

    @property
    def is_stored_quantized(self) -> bool:
        return self._format is not None

    @property
    def input_multiple(self) -> int:
        """Return the number that must divide the width of a rank's slice of a layer's inputs."""
        schemes = self._format.schemes if self._format else ()
        return max(
            (8 // s.bits if s.block[1] == ALL else GROUP_MULTIPLE for s in schemes), default=1
        )

    def has_matrix(self, name: str) -> bool:
        return any(self.has(name + suffix) for suffix in _VALUES)

    def shape(self, name: str) -> tuple[int, ...]:
        header = self._source.header(name) if isinstance(self._source, Headers) else None
        return header[1] if header else ()

    def tensor(self, name: str, *shape: int) -> Tensor:
        release_freed_memory()
        return self._counted(name, self._source.read(name, shape))

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        has_bias: bool = False,
        rows: Tensor | None = None,
    ) -> Weight:
        """Return a linear layer's weight or some of its rows, rounded if that was asked for."""
        weight = select_rows(self.stored_matrix(name, outputs, inputs, has_bias), rows)
        return self._rounded(name, weight)

    def stored_matrix(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> Weight:
        if quantized := self._read_quantized(name, (), outputs, inputs, has_bias):
            return quantized[0]
        return self.tensor(f"{name}.weight", outputs, inputs)

    def table(self, name: str, outputs: int, inputs: int, own: range) -> LazyWeight:
        """Return these rows of a stored matrix. Those of a plain one stay in their file."""
        source, key = self._source, f"{name}.weight"
        if isinstance(source, SafetensorsFiles) and (source.header(key) or [""])[0] in FLOAT_TYPES:
            read = partial(source.read, key, (outputs, inputs))
            self._count(key, outputs, inputs, read)
            return LazyWeight(own, read)
        return LazyWeight(own, self.stored_matrix(name, outputs, inputs).__getitem__)

    def stack(
        self, name: str, count: int, outputs: int, inputs: int, is_transposed: bool = False
    ) -> Iterable[Weight]:
        """Return the weights of `count` experts that are stored as one tensor.

        With `is_transposed`, a plain tensor has the shape [count, inputs, outputs].
        """
        if quantized := self._read_quantized(name, (count,), outputs, inputs, has_bias=False):
            return quantized
        plain: Iterable[Tensor]
        if not isinstance(self._source, Headers):  # a whole random stack would take gigabytes
            plain = (self.tensor(f"{name}.{index}", outputs, inputs) for index in range(count))
        elif is_transposed:
            plain = (each.T.contiguous() for each in self.tensor(name, count, inputs, outputs))
        else:
            plain = self.tensor(name, count, outputs, inputs)
        return (self._rounded(name, each) for each in plain)

    def as_head(self, weight: Weight) -> Weight:
        """Round the LM head to int8 in either mode, since FP8 would cost more perplexity."""
        if self._rounding and isinstance(weight, Tensor):
            return round_weight(weight, torch.int8)
        return weight

    def parameter_bytes(self, plain: int, in_layers: int, in_head: int) -> ParameterBytes:
        """Return the sizes, given the bytes of a plain parameter and the numbers of parameters."""
        if not self._format:
            return ParameterBytes(1, 1, plain) if self._rounding else ParameterBytes(*[plain] * 3)
        if not isinstance(source := self._source, Headers):
            typical = (each.bytes(_SIDE, _SIDE, plain) / _SIDE**2 for each in self._format.schemes)
            return ParameterBytes(max(typical), plain, plain)
        sizes = source.sizes(plain)
        layers = sum(size for name, size in sizes.items() if _IN_A_LAYER.match(name))
        head = sum(size for name, size in sizes.items() if name.startswith(f"{HEAD}."))
        return ParameterBytes(layers / in_layers, head / in_head or plain, plain)

    def _read_quantized(
        self, name: str, stack: tuple[int, ...], outputs: int, inputs: int, has_bias: bool
    ) -> list[Weight]:
        """Return the weights under this name, or none if they are not stored quantised."""
        if not (self._format and isinstance(source := self._source, Headers)):
            return []
        if not self.has_matrix(name):
            raise SetupError(
                f"the weights of the layer {name} are missing; "
                "use the config that belongs to these weights"
            )
        for suffix in _VALUES:
            header = source.header(name + suffix)
            if header and (suffix in _PACKED or header[0] not in FLOAT_TYPES):
                release_freed_memory()
                layer = StoredLayer(
                    source, lambda n: self._counted(n, source.take(n)), name, stack, outputs, inputs
                )
                stored_name = source.stored_name(name + suffix).removesuffix(suffix)
                return layer.read(self._format, stored_name, has_bias)
        return []

    def _rounded(self, name: str, weight: Weight) -> Weight:
        if not isinstance(weight, Tensor):
            return weight
        if self._format and not isinstance(self._source, Headers):  # it is a random one
            scheme = self._format.declared_scheme(name)
            return imitate(weight, scheme) if scheme else weight
        return round_weight(weight, self._rounding) if self._rounding else weight

    def _counted(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_meta and tensor.numel():
            rows = torch.atleast_1d(tensor)
            self._count(name, len(rows), rows.numel() // len(rows), rows.__getitem__)
        return tensor

    def _count(self, name: str, rows: int, width: int, read: Callable[[slice], Tensor]) -> None:
        """Add this rank's share of a tensor's blocks to the checksum."""
        step, partition = max(1, _CHECKSUM_BLOCK // width), self._partition
        starts, ranks = range(0, rows, step), (partition.rank, partition.rank + 1)
        first, stop = (len(starts) * rank // partition.degree for rank in ranks)
        for start in starts[first:stop]:
            content = (
                read(slice(start, min(start + step, rows))).flatten().view(torch.uint8).numpy()
            )
            place = xxhash.xxh3_64_intdigest(f"{name} {start}".encode())
            self.checksum += xxhash.xxh3_64_intdigest(content.data, place)
            self.checksum %= CHECKSUMS


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc would keep up to half the model's size."""
    with suppress(AttributeError):  # other C libraries have no malloc_trim
        ctypes.CDLL(None).malloc_trim(0)
