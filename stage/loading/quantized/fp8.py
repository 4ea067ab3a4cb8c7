"""FP8 weights with a scale for the tensor, each channel or each block."""

from dataclasses import dataclass

from stage.kernels.quantization import E8M0, QuantizedWeight
from stage.loading.fields import RawConfig, require
from stage.loading.quantized import base
from stage.loading.quantized.base import ALL, ANY_LAYER, Part, QuantFormat, Scheme, Stored


@dataclass(frozen=True)
class Fp8(Scheme):
    has_exponents: bool = False  # its scales are powers of two, which may be stored in a byte

    @property
    def kind(self) -> str:
        return "fp8"

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        shapes = *self.grid_shapes(outputs, inputs), (), (1,), (1, 1)
        types = *base.SCALE_TYPES, *("F8_E8M0", "U8") * self.has_exponents
        return {
            "weight": Part({"F8_E4M3": [(outputs, inputs)]}),
            # In spite of its name, the alias multiplies too.
            "weight_scale": Part(dict.fromkeys(types, shapes), alias="weight_scale_inv"),
        }

    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        grid = stored["weight_scale"]
        grid = grid.view(E8M0).bfloat16() if grid.itemsize == 1 else grid  # which is exact
        scales = self.by_output(grid, outputs, inputs)
        weight, size = stored["weight"], self.group_size(inputs)
        return QuantizedWeight(weight, scales, size, allows_fp8_inputs=self.allows_fp8_inputs)


def read_format(raw: RawConfig) -> QuantFormat:
    """Read the config. Without blocks, only a scale's shape tells a tensor's from a channel's."""
    base.one_of(raw, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    require(raw, "expert_dtype", "fp8")
    has_blocks = raw.get("weight_block_size") is not None
    block = base.read_block(raw, "weight_block_size") if has_blocks else (1, ALL)
    is_declared = raw.get("activation_scheme") in ("dynamic", "static")
    has_exponents = base.one_of(raw, "scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
    scheme = Fp8(8, block, has_exponents, allows_fp8_inputs=is_declared)
    return QuantFormat("fp8", [(ANY_LAYER, scheme)])
