"""What differs between a CPU and a GPU besides the kernels: memory, streams, events and graphs."""

import os
from pathlib import Path

from stage.api import SetupError
from stage.devices.base import Device
from stage.devices.reference import ReferenceDevice
from stage.kernels.disk_cache import HOME, writable
from stage.settings import StageSettings


def open_device(settings: StageSettings, memory: int, sharers: int = 1, index: int = 0) -> Device:
    """Return the device that the settings select.

    `memory` is this rank's share of host memory. `sharers` counts the ranks on its GPU, itself
    included, and `index` is that GPU's place among the visible ones. The imports are lazy, so that
    a CPU needs no Triton and a GPU needs no numba.
    """
    assert settings.device != "auto", "whoever starts a worker chooses its device"
    if settings.device == "cuda":
        if settings.kernels == "reference":
            raise SetupError("stage.kernels reference runs only on a CPU; add --device cpu")
        triton_cache = os.environ.get("TRITON_CACHE_DIR") or HOME / ".triton" / "cache"
        os.environ["TRITON_CACHE_DIR"] = str(writable(Path(triton_cache)))
        from stage.devices.cuda import CudaRuntime
        from stage.devices.gpu import GpuDevice

        return GpuDevice(CudaRuntime(index), memory, sharers)

    if settings.kernels == "reference":
        return ReferenceDevice(memory)
    from stage.devices.cpu import CpuDevice

    return CpuDevice(memory)
