"""What differs between a CPU and a GPU beyond the kernels: memory, and how work gets there."""

import torch

from stage.api import SetupError
from stage.devices.base import Device
from stage.devices.reference import ReferenceDevice
from stage.settings import StageSettings


def open_device(settings: StageSettings, memory: int, sharers: int = 1) -> Device:
    """`memory` is this process's share of the host's, and `sharers` have its GPU, itself included.

    Each path is imported only if it is taken, since neither needs the other's compiler.
    """
    if settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available()):
        if settings.kernels == "reference":
            raise SetupError("stage.kernels reference runs only on a CPU; add --device cpu")
        from stage.devices.cuda import CudaRuntime
        from stage.devices.gpu import GpuDevice

        return GpuDevice(CudaRuntime(), memory, sharers)

    if settings.kernels == "reference":
        return ReferenceDevice(memory)
    from stage.devices.cpu import CpuDevice

    return CpuDevice(memory)
