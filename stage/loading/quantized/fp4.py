"""MXFP4 and NVFP4, whose values are e2m1, two to a byte, and whose scales take a byte each."""

from dataclasses import dataclass

from stage.kernels.quantization import E8M0, QuantizedWeight
from stage.loading.fields import RawConfig
from stage.loading.quantized.base import ANY_LAYER, Part, QuantFormat, Scheme, Stored, scale_part


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """Each 32 inputs share a power of two. The aliases are the names that gpt-oss uses."""

    bits: int = 4
    block: tuple[int, int] = 1, 32

    @property
    def kind(self) -> str:
        return "mxfp4"

    def bytes(self, outputs: int, inputs: int, scale_bytes: int = 2) -> int:
        return super().bytes(outputs, inputs, 1)

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        grid = self.grid(outputs, inputs)
        shapes = (outputs, inputs // 2), (*grid, self.block[1] // 2)
        return {
            "weight_packed": Part({"U8": shapes}, alias="weight_blocks"),
            "weight_scale": Part({"U8": [grid], "F8_E8M0": [grid]}, alias="weight_scales"),
        }

    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        values = stored["weight_packed"].flatten(1)[:, : inputs // 2]
        return QuantizedWeight(values, stored["weight_scale"].view(E8M0), self.block[1], self.bits)


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """Each 16 inputs share a scale in FP8, and the whole tensor has one more in float32."""

    bits: int = 4
    block: tuple[int, int] = 1, 16
    divides: bool = False  # compressed-tensors divides by the tensor's scale; ModelOpt multiplies

    @property
    def kind(self) -> str:
        return "nvfp4"

    def bytes(self, outputs: int, inputs: int, scale_bytes: int = 2) -> int:
        return super().bytes(outputs, inputs, 1) + 4 * outputs

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        return {
            "weight": Part({"U8": [(outputs, inputs // 2)]}, alias="weight_packed"),
            "weight_scale": Part({"F8_E4M3": [self.grid(outputs, inputs)]}),
            "weight_global_scale" if self.divides else "weight_scale_2": scale_part((), (1,)),
        }

    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        values, scales, whole = stored.values()
        own = (1 / whole.float() if self.divides else whole.float()).repeat(outputs, 1)
        return QuantizedWeight(values, scales, self.block[1], self.bits, row_scales=own)


def read_format(raw: RawConfig) -> QuantFormat:
    return QuantFormat("mxfp4", [(ANY_LAYER, Mxfp4())])
