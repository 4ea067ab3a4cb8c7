"""Checks and reads the tensors that hold one quantised layer."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stage.api import SetupError
from stage.kernels.quantization import FP8, Weight
from stage.loading.quantized.base import Part, QuantFormat, Scheme
from stage.loading.tensors import Headers, Shape

# Activations stay wide and KV gets its scales as it is written, so these are not needed.
_ACTIVATION_SCALES = re.compile(
    r"[._]((input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)"
    r"|[kv]_proj\.[kv]_bias)$"
)


def is_activation_scale(name: str) -> bool:
    return bool(_ACTIVATION_SCALES.search(name))


@dataclass(frozen=True)
class StoredLayer:
    """A layer of a quantised checkpoint, or the same layer of several experts in one stack."""

    source: Headers
    read_tensor: Callable[[str], Tensor]
    name: str
    stack: Shape  # empty, or the number of experts
    outputs: int
    inputs: int

    def read(self, weights_format: QuantFormat, stored_name: str, has_bias: bool) -> list[Weight]:
        """Return the weight, or each expert's. From headers alone, they have no values."""
        try:
            if not (scheme := weights_format.scheme(stored_name)):
                raise SetupError(
                    "it is quantised, but the config ignores it or has no target for it"
                )
            scheme.check_fits(self.inputs)
            parts = scheme.parts(self.outputs, self.inputs)
            found = {key: self._read_part(key, part, scheme) for key, part in parts.items()}
            stored = {key: tensor for key, tensor in found.items() if tensor is not None}
            # Some writers store these for every layer, and fill them with zeros if it has none.
            if "weight_zero_point" not in parts:
                self._check_zero("weight_zero_point")
            if not has_bias:
                self._check_zero("bias")
            if not self.stack:
                return [self._decode(scheme, stored)]
            experts = zip(*stored.values(), strict=True)
            return [self._decode(scheme, dict(zip(stored, each, strict=True))) for each in experts]
        except SetupError as error:
            raise SetupError(
                f"the layer {self.name} cannot be loaded: {error}; "
                "check that config.json belongs to these weights, or choose another checkpoint"
            ) from None

    def _decode(self, scheme: Scheme, stored: dict[str, Tensor]) -> Weight:
        if any(tensor.is_meta for tensor in stored.values()):
            return torch.empty(self.outputs, self.inputs, device="meta")
        weight = scheme.decode(stored, self.outputs, self.inputs)
        tables = (each for each in (weight.scales, weight.row_scales) if each is not None)
        if not all(each.float().isfinite().all() for each in tables):
            raise SetupError("one of its scales is not finite")
        if weight.values.dtype == FP8 and (weight.values.view(torch.uint8) | 0x80).max() == 0xFF:
            raise SetupError("one of its values is NaN")
        return weight

    def _full_name(self, key: str) -> str:
        """Return a tensor's name. A stack has no `.weight`, so its scales are `<name>_scale`."""
        return self.name + key.removeprefix("weight") if self.stack else f"{self.name}.{key}"

    def _read_part(self, key: str, part: Part, scheme: Scheme) -> Tensor | None:
        if part.alias and self.source.has(self._full_name(part.alias)):
            key = part.alias
        if not (header := self.source.header(name := self._full_name(key))):
            if part.is_optional:
                return None
            names = f"{key} or {part.alias}" if part.alias else key
            raise SetupError(f"its tensor {names} is missing")
        dtype, shape = header
        if dtype not in part.shapes:
            types = " or ".join(part.shapes)
            raise SetupError(f"its tensor {key} has the type {dtype}, but {scheme} needs {types}")
        if shape not in (allowed := [(*self.stack, *each) for each in part.shapes[dtype]]):
            wanted = list(allowed[0])
            raise SetupError(
                f"its tensor {key} has shape {list(shape)}, but {scheme} implies {wanted}"
            )
        return self.read_tensor(name)

    def _check_zero(self, key: str) -> None:
        if self.source.has(name := self._full_name(key)):
            tensor = self.read_tensor(name)
            if not tensor.is_meta and tensor.float().any():
                raise SetupError(f"its {key} is not zero, but the config says that it has none")
