"""GPTQ, in which a word holds neighbouring inputs of one output."""

import re
from dataclasses import dataclass

from stage.kernels.quantization import QuantizedWeight
from stage.loading.fields import RawConfig, require, require_off, section
from stage.loading.quantized import base
from stage.loading.quantized.base import ANY_LAYER, Part, QuantFormat, Scheme, Stored
from stage.loading.quantized.integers import (
    as_bytes,
    group_index_part,
    integer_weight,
    unpack,
    words,
)
from stage.loading.quantized.names import read_pattern

_ONES = {4: 0x11111111, 8: 0x01010101}  # a word whose numbers are all 1


@dataclass(frozen=True)
class Gptq(Scheme):
    is_v2: bool  # the first format stores its zero points less one

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        _, groups = self.grid(outputs, inputs)
        return {
            "qweight": Part({"I32": [(words(inputs, self.bits), outputs)]}),
            "scales": base.scale_part((groups, outputs)),
            "qzeros": Part({"I32": [(groups, words(outputs, self.bits))]}),
            "g_idx": group_index_part(inputs),
        }

    def decode(self, stored: Stored, outputs: int, inputs: int) -> QuantizedWeight:
        # The ones were taken from whole words, where a zero point of 0 borrows from the next.
        packed_zeros = stored["qzeros"] + (0 if self.is_v2 else _ONES[self.bits])
        zeros = unpack(packed_zeros, self.bits)[:, :outputs].T
        values, scales = as_bytes(stored["qweight"].T), stored["scales"].T
        return integer_weight(self, inputs, values, scales, zeros, stored.get("g_idx"))


def read_format(raw: RawConfig) -> QuantFormat:
    key = "checkpoint_format" if raw.get("checkpoint_format") else "format"
    name = base.one_of(raw, key, ["gptq", "gptq_v2"], "gptq")
    require(raw, "format", raw.get(key))

    def scheme(overrides: RawConfig) -> Gptq:
        own = {"group_size": -1, **raw, **overrides}
        require_off(own, "is_marlin_format", "rotation", "adapter")
        bits, block = base.one_of(own, "bits", list(_ONES)), base.read_group(own)
        return Gptq(bits, block, name == "gptq_v2", has_zeros=own.get("sym") is False)

    rules: list[tuple[re.Pattern[str], Scheme | None]] = []
    for expression in (dynamic := section(raw, "dynamic")):
        pattern = read_pattern("dynamic", re.sub(r"^[+-]:", "", expression))
        is_skipped = expression.startswith("-:")
        rules.append((pattern, None if is_skipped else scheme(section(dynamic, expression))))
    return QuantFormat(name, [*rules, (ANY_LAYER, scheme({}))])
