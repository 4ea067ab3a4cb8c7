"""One GPU, or this worker's share of it."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch

from stage.cache import sizing
from stage.collectives import Collectives
from stage.devices.base import Stream
from stage.devices.cuda import CudaRuntime
from stage.devices.cuda_graphs import CudaGraphStream
from stage.devices.tuning import Tuner
from stage.kernels.base import Kernels, ModelShape
from stage.kernels.gpu import TritonKernels, trials
from stage.kernels.gpu.jit import LaunchContext
from stage.settings import StageSettings

_LARGE_BYTES, _LARGE_CAPABILITY = 70 * 2**30, (9, 0)  # like vLLM's rule, these leave out the A100


class GpuDevice:
    name: Literal["cpu", "cuda"] = "cuda"
    probe_rows = 1024

    def __init__(self, cuda: CudaRuntime, host_memory: int, sharers: int) -> None:
        self._cuda, self._host_memory, self._sharers = cuda, host_memory, sharers
        self._peak: int | None = None

    def is_large(self) -> bool:
        share = self._cuda.free_and_total()[1] // self._sharers
        return share >= _LARGE_BYTES and self._cuda.capability >= _LARGE_CAPABILITY

    def fastest_dtype(self) -> Literal["bfloat16"]:
        return "bfloat16"

    def kernels(self, dtype: torch.dtype) -> Kernels:
        cuda = self._cuda
        return TritonKernels(dtype, LaunchContext(cuda.device, cuda.processors, cuda.capability))

    def tune(
        self, kernels: Kernels, shape: ModelShape, budget_s: float | None, ranks: Collectives
    ) -> None:
        assert isinstance(kernels, TritonKernels)
        # Ranks on cards of different generations choose among the candidates of the oldest.
        major, minor = min(ranks.exchange(kernels.context.capability))
        kernels.context.capability = major, minor
        tried, choices = list(trials.for_model(kernels, shape)), kernels.context.choices
        Tuner(self._cuda, kernels).tune(tried, budget_s)
        own = [trial.candidates.index(choices[trial.operation]) for trial in tried]
        for trial, index in zip(tried, ranks.exchange(own)[0], strict=True):
            choices[trial.operation] = trial.candidates[index]

    def compile(self, trial: Callable[[], object], report: Callable[[int, int], None]) -> None:
        """Do nothing, since tuning and capturing have compiled the kernels."""

    def size_kv_pool(self, settings: StageSettings, needs: sizing.MemoryNeeds) -> StageSettings:
        free, total = self._cuda.free_and_total()
        gpu = sizing.GpuMemory(total, free + self._cuda.held(), self._sharers, self._peak)
        return sizing.fit_gpu(settings, needs, gpu, self._host_memory)

    def profile_memory(self, trial: Callable[[], object]) -> None:
        self._peak = self._cuda.peak(trial)

    def create_stream(self, max_rows: int) -> Stream:
        return CudaGraphStream(self._cuda, max_rows)

    def set_threads(self, own: int, permits: Sequence[memoryview] = ()) -> None:
        torch.set_num_threads(own + len(permits))

    def attach(self) -> None:
        self._cuda.attach()

    def attach_for_copies(self) -> None:
        self._cuda.use_own_stream()

    def host_memory(self, size: int) -> torch.Tensor:
        return self._cuda.pinned(size)
