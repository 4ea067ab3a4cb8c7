"""oneDNN's matmuls, for CPUs with 16-bit instructions that no kernel here uses.

Its operators are private to torch, so only this file names them.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from stage.kernels.weight_memory import WeightMemory

_INSTRUCTIONS = {
    torch.bfloat16: {"bf16"},  # Arm's
    torch.float16: {"amx_fp16", "avx512_fp16"},
}
_OPERATORS = "_reorder_linear_weight", "_linear_pointwise"
_CHECKS = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}


def is_faster(dtype: torch.dtype) -> bool:
    return bool(_cpu_flags().intersection(_INSTRUCTIONS.get(dtype, ()))) and is_available(dtype)


def is_available(dtype: torch.dtype) -> bool:
    if not all(hasattr(torch.ops.mkldnn, name) for name in (*_OPERATORS, *_CHECKS.values())):
        return False
    return dtype not in _CHECKS or bool(getattr(torch.ops.mkldnn, _CHECKS[dtype])())


@cache
def _cpu_flags() -> frozenset[str]:
    """Read the CPU's flags from Linux, since LLVM does not report Arm's bfloat16."""
    return frozenset(Path("/proc/cpuinfo").read_text().split())


class OneDnnLinear:
    def __init__(
        self, weight: Tensor, bias: Tensor | None, memory: WeightMemory | None = None
    ) -> None:
        memory = memory or WeightMemory(weight.device)
        self._weight = memory.adopt(torch.ops.mkldnn._reorder_linear_weight(weight, None))
        self._bias = memory.keep_any(bias)
        self._multiply: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, self._weight, self._bias, "none", [], "")
