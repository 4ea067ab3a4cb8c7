"""The compressed-tensors format: FP8, int8, and int4, int8 or FP4 packed along the inputs."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from stage.api import SetupError
from stage.kernels.quantization import QuantizedWeight
from stage.loading.fields import RawConfig, flag, require, require_off, section
from stage.loading.quantized import base, integers
from stage.loading.quantized.base import ALL, Part, QuantFormat, Scheme, Stored, one_of
from stage.loading.quantized.fp4 import Mxfp4, Nvfp4
from stage.loading.quantized.fp8 import Fp8
from stage.loading.quantized.names import read_names, read_pattern

_PACKED = "pack-quantized"
_FP4 = {f"nvfp4-{_PACKED}": Nvfp4(divides=True), f"mxfp4-{_PACKED}": Mxfp4()}
_LAYOUTS = _PACKED, "int-quantized", "float-quantized", "naive-quantized", *_FP4
_EMBEDDING = r"(.*\.)?(embed_tokens|wte)$"
_CLASSES = {"Embedding": _EMBEDDING, "Linear": f"(?!{_EMBEDDING})"}


@dataclass(frozen=True)
class Integers(Scheme):
    """Values and zero points are signed. Packing adds half their range, as the kernels want."""

    is_packed: bool
    has_input_order: bool

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        (rows, groups), shapes = self.grid(outputs, inputs), self.grid_shapes(outputs, inputs)
        parts = {"weight": Part({"I8": [(outputs, inputs)]})}
        if self.is_packed:
            parts = {
                "weight_packed": Part({"I32": [(outputs, integers.words(inputs, self.bits))]}),
                "weight_shape": Part({"I64": [(2,)], "I32": [(2,)]}, is_optional=True),
            }
        parts["weight_scale"] = base.scale_part(*shapes)
        g_idx = integers.group_index_part(inputs)
        parts["weight_g_idx"] = g_idx._replace(is_optional=not self.has_input_order)
        if self.has_zeros:
            packed = [(integers.words(rows, self.bits), groups)]
            parts["weight_zero_point"] = Part({"I8": shapes, "I32": packed})
        return parts

    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        if (shape := stored.get("weight_shape")) is not None and list(shape) != [outputs, inputs]:
            raise SetupError(f"its weight_shape is {shape.tolist()}, and not {[outputs, inputs]}")
        if self.is_packed:
            values = integers.as_bytes(stored["weight_packed"])
        else:
            values = self._unsigned(stored["weight"])
        if (zeros := stored.get("weight_zero_point")) is not None:
            if zeros.dtype == torch.int32:
                zeros = integers.unpack(zeros.T, self.bits).T[: self.grid(outputs, inputs)[0]]
            else:
                zeros = self._unsigned(zeros)
            zeros = self.by_output(zeros, outputs, inputs)
        scales = self.by_output(stored["weight_scale"], outputs, inputs)
        g_idx = stored.get("weight_g_idx")
        return integers.integer_weight(self, inputs, values, scales, zeros, g_idx)

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + (1 << self.bits - 1)


def read_format(raw: RawConfig) -> QuantFormat:
    """Read the config. Of the targets, a name wins over an expression, and that over a class."""
    require_off(raw, "transform_config")
    if section(raw, "sparsity_config").get("format") != "dense":  # whose zeros are stored
        require_off(raw, "sparsity_config")
    targets: dict[str, Scheme] = {}
    for name in (groups := section(raw, "config_groups")):
        if (group := section(groups, name)).get("weights"):  # or it rounds only activations
            layout = one_of(group, "format", _LAYOUTS, raw.get("format"))
            targets |= dict.fromkeys(read_names(group, "targets"), _read_scheme(group, layout))
    ranked = sorted(targets, key=lambda name: (name in _CLASSES, name.startswith("re:"), name))
    ignored = [(_pattern("ignore", name), None) for name in read_names(raw, "ignore")]
    rules = [(_pattern("targets", name), targets[name]) for name in ranked]
    return QuantFormat("compressed-tensors", [*ignored, *rules])


def _read_scheme(group: RawConfig, layout: str) -> Scheme:
    raw, is_packed = section(group, "weights"), layout == _PACKED
    if fp4 := _FP4.get(layout):
        implied = {"type": "float", "num_bits": 4, "symmetric": True, "group_size": fp4.block[1]}
        for name, value in implied.items():
            require(raw, name, value)
        return fp4
    is_integer = one_of(raw, "type", ["int"] if is_packed else ["int", "float"], "int") == "int"
    bits, block = one_of(raw, "num_bits", [4, 8] if is_packed else [8], 8), _read_block(raw)
    if not is_integer:
        require(raw, "symmetric", True)
        inputs = section(group, "input_activations")
        is_declared = (inputs.get("type"), inputs.get("num_bits", 8)) == ("float", 8)
        return Fp8(bits, block, allows_fp8_inputs=is_declared)
    has_zeros = not flag({"symmetric": True, **raw}, "symmetric")
    has_order = raw.get("actorder") in ("group", "dynamic")
    return Integers(bits, block, is_packed, has_order, has_zeros=has_zeros)


def _read_block(raw: RawConfig) -> tuple[int, int]:
    implied = "tensor" if raw.get("group_size") is None else "group"
    match one_of(raw, "strategy", ["tensor", "channel", "group", "block"], implied):
        case "tensor":
            return ALL, ALL
        case "channel":
            return 1, ALL
        case "group":
            return base.read_group(raw)
    return base.read_block(raw, "block_structure")


def _pattern(field: str, name: str) -> re.Pattern[str]:
    if name.startswith("re:"):
        return read_pattern(field, name.removeprefix("re:"))
    return re.compile(_CLASSES.get(name, f"{re.escape(name)}$"))
