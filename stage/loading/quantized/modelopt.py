"""The checkpoints of NVIDIA's Model Optimizer: FP8, NVFP4, or one of those for each module."""

from dataclasses import dataclass

from stage.loading.fields import RawConfig, invalid, require, section
from stage.loading.quantized.base import ALL, ANY_LAYER, QuantFormat, Scheme, one_of
from stage.loading.quantized.fp4 import Nvfp4
from stage.loading.quantized.fp8 import Fp8
from stage.loading.tensors import Shape

_BLOCKS = {"fp8": (ALL, ALL), "fp8_per_channel_per_token": (1, ALL), "fp8_pb_wo": (128, 128)}
_ALGORITHMS, _MIXED = (*_BLOCKS, "nvfp4", "w4a16_nvfp4"), "mixed_precision"


@dataclass(frozen=True)
class ModelOptFp8(Fp8):
    def grid_shapes(self, outputs: int, inputs: int) -> list[Shape]:
        rows, groups = self.grid(outputs, inputs)
        return [*super().grid_shapes(outputs, inputs), (rows, 1, groups, 1)]


def read_format(raw: RawConfig) -> QuantFormat:
    if raw.get("quant_algo") is None and raw.get("kv_cache_quant_algo"):
        return QuantFormat("modelopt", [])
    if one_of(raw, "quant_algo", [*_ALGORITHMS, _MIXED]) != _MIXED:
        return QuantFormat("modelopt", [(ANY_LAYER, _read_scheme(raw))])
    if not (table := section(raw, "quantized_layers")):
        raise invalid("quantized_layers", table, "an object with each layer's quant_algo")
    return QuantFormat("modelopt", [], {name: _read_scheme(section(table, name)) for name in table})


def _read_scheme(raw: RawConfig) -> Scheme:
    if (algorithm := one_of(raw, "quant_algo", _ALGORITHMS)) in _BLOCKS:
        return ModelOptFp8(8, _BLOCKS[algorithm], allows_fp8_inputs=not algorithm.endswith("_wo"))
    require(raw, "group_size", Nvfp4.block[1])
    return Nvfp4()
