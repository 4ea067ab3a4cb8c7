"""FP8 weights with a scale for the tensor, each channel or each block."""

from dataclasses import dataclass

from stage.kernels.quantization import QuantizedWeight
from stage.loading.fields import RawConfig, require
from stage.loading.quantized import base
from stage.loading.quantized.base import ALL, ANY_LAYER, Part, QuantFormat, Scheme, Stored


@dataclass(frozen=True)
class Fp8(Scheme):
    @property
    def kind(self) -> str:
        return "fp8"

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        shapes = *self.grid_shapes(outputs, inputs), (), (1,), (1, 1)
        return {
            "weight": Part({"F8_E4M3": [(outputs, inputs)]}),
            # In spite of its name, the alias multiplies too.
            "weight_scale": base.scale_part(*shapes, alias="weight_scale_inv"),
        }

    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        scales = self.by_output(stored["weight_scale"], outputs, inputs)
        weight, size = stored["weight"], self.group_size(inputs)
        return QuantizedWeight(weight, scales, size, allows_fp8_inputs=self.allows_fp8_inputs)


def read_format(raw: RawConfig) -> QuantFormat:
    """Read the config. Without blocks, only a scale's shape tells a tensor's from a channel's."""
    require(raw, "fmt", "e4m3")
    require(raw, "expert_dtype", "fp8")
    has_blocks = raw.get("weight_block_size") is not None
    block = base.read_block(raw, "weight_block_size") if has_blocks else (1, ALL)
    is_declared = raw.get("activation_scheme") in ("dynamic", "static")
    return QuantFormat("fp8", [(ANY_LAYER, Fp8(8, block, allows_fp8_inputs=is_declared))])
