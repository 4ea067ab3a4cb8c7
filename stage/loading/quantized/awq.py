"""AWQ in its GEMM layout, in which a word holds eight outputs of one input, interleaved."""

from dataclasses import dataclass

import torch

from stage.kernels.quantization import QuantizedWeight
from stage.loading.fields import RawConfig, require_off, unsupported
from stage.loading.quantized import base
from stage.loading.quantized.base import ANY_LAYER, Part, QuantFormat, Scheme, Stored
from stage.loading.quantized.integers import integer_weight, unpack, words


@dataclass(frozen=True)
class Awq(Scheme):
    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        (_, groups), width = self.grid(outputs, inputs), words(outputs, self.bits)
        return {
            "qweight": Part({"I32": [(inputs, width)]}),
            "scales": base.scale_part((groups, outputs)),
            "qzeros": Part({"I32": [(groups, width)]}),
        }

    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        # A word holds its four even outputs, and above them its four odd ones.
        output = torch.arange(outputs)
        places = output // 8 * 8 + output % 2 * 4 + output % 8 // 2
        numbers = unpack(stored["qweight"], self.bits)
        values = (numbers[0::2] | numbers[1::2] << 4).T.contiguous()[places]
        zeros = unpack(stored["qzeros"], self.bits).T[places]
        return integer_weight(self, inputs, values, stored["scales"].T, zeros)


def read_format(raw: RawConfig) -> QuantFormat:
    raw = {"bits": raw.get("w_bit"), "group_size": raw.get("q_group_size"), **raw}
    for name in ("version", "format", "checkpoint_format"):
        base.one_of(raw, name, ["gemm"], "gemm")
    if raw.get("backend") == "llm-awq":  # it has a layout of its own, whatever `version` says
        raise unsupported("backend", raw["backend"])
    require_off(raw, "dynamic", "rotation", "adapter")
    scheme = Awq(base.one_of(raw, "bits", [4]), base.read_group(raw), has_zeros=True)
    return QuantFormat("awq", [(ANY_LAYER, scheme)])
