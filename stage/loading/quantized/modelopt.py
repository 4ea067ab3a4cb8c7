"""The FP8 checkpoints of NVIDIA's Model Optimizer."""

from dataclasses import dataclass

from stage.loading.fields import RawConfig, section
from stage.loading.quantized.base import ALL, ANY_LAYER, QuantFormat, one_of
from stage.loading.quantized.fp8 import Fp8
from stage.loading.tensors import Shape

_BLOCKS = {"fp8": (ALL, ALL), "fp8_per_channel_per_token": (1, ALL), "fp8_pb_wo": (128, 128)}


@dataclass(frozen=True)
class ModelOptFp8(Fp8):
    def grid_shapes(self, outputs: int, inputs: int) -> list[Shape]:
        rows, groups = self.grid(outputs, inputs)
        return [*super().grid_shapes(outputs, inputs), (rows, 1, groups, 1)]


def read_format(raw: RawConfig) -> QuantFormat:
    raw = {**section(raw, "quantization"), **raw}
    if raw.get("quant_algo") is None and raw.get("kv_cache_quant_algo"):
        return QuantFormat("modelopt", [])
    algorithm = one_of(raw, "quant_algo", list(_BLOCKS))
    is_weight_only = algorithm.endswith("_wo")
    scheme = ModelOptFp8(8, _BLOCKS[algorithm], allows_fp8_inputs=not is_weight_only)
    return QuantFormat("modelopt", [(ANY_LAYER, scheme)])
