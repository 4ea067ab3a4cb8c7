"""The CPU with its tuned kernels."""

from typing import Literal

import torch

from stage.devices.reference import ReferenceDevice
from stage.kernels import cpu
from stage.kernels.base import Kernels
from stage.kernels.cpu.primitives.jit import set_num_threads


class CpuDevice(ReferenceDevice):
    def fastest_dtype(self) -> Literal["bfloat16", "float32"]:
        return cpu.fastest_dtype()

    def kernels(self, dtype: torch.dtype) -> Kernels:
        return cpu.CpuKernels(dtype)

    def set_num_threads(self, count: int) -> None:
        set_num_threads(count)
