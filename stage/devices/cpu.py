"""The CPU with its tuned kernels."""

from typing import Literal

import torch

from stage.devices.reference import Host
from stage.kernels import cpu
from stage.kernels.base import Kernels
from stage.kernels.cpu.primitives.jit import use_threads


class Cpu(Host):
    def fastest_dtype(self) -> Literal["bfloat16", "float32"]:
        return cpu.fastest_dtype()

    def kernels(self, dtype: torch.dtype) -> Kernels:
        return cpu.CpuKernels(dtype)

    def use_threads(self, count: int) -> None:
        use_threads(count)
