"""The CPU with its tuned kernels."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch

from stage.collectives import Collectives
from stage.devices.reference import ReferenceDevice
from stage.kernels import cpu
from stage.kernels.base import Kernels, ModelShape
from stage.kernels.cpu import onednn
from stage.kernels.cpu.graph import POOL, DryRun
from stage.kernels.cpu.primitives.cache import compile_all


class CpuDevice(ReferenceDevice):
    _uses_onednn = False

    def fastest_dtype(self) -> Literal["bfloat16", "float32"]:
        return cpu.fastest_dtype()

    def kernels(self, dtype: torch.dtype) -> Kernels:
        return cpu.CpuKernels(dtype)

    def tune(
        self, kernels: Kernels, shape: ModelShape, budget_s: float | None, ranks: Collectives
    ) -> None:
        """Hand the threads with which torch has loaded the model over to the kernels."""
        self._uses_onednn = onednn.is_faster(kernels.dtype)
        self.set_threads(torch.get_num_threads())

    def compile(self, trial: Callable[[], object], report: Callable[[int, int], None]) -> None:
        compile_all(DryRun(trial).missing, report)

    def set_threads(self, own: int, permits: Sequence[memoryview] = ()) -> None:
        """Give torch the threads only for oneDNN, since it waits even for one with no core."""
        POOL.resize(own, permits)
        torch.set_num_threads(own + len(permits) if self._uses_onednn else 1)
