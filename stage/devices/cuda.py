"""Every call into CUDA. The rest of the GPU path is plain torch, so tests can run it on a CPU."""

import gc
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stage.api import SetupError
from stage.devices.base import Event

Work = Callable[[], Sequence[Tensor]]

# This is the first with bfloat16 and asynchronous copies, and the oldest that Triton supports.
_MIN_CAPABILITY = 8, 0
_TIMED_ROUNDS, _REPLAYS = 5, 4


class CudaRuntime:
    """The runtime drives one of the visible GPUs. All work runs in order, on the current stream."""

    def __init__(self, index: int = 0) -> None:
        self.device = torch.device("cuda", index)
        try:
            gpu = torch.cuda.get_device_properties(self.device)
        except (RuntimeError, AssertionError) as error:  # the latter from a build without CUDA
            cause = str(error).partition("\n")[0]
            raise SetupError(
                f"torch {torch.__version__} finds no GPU ({cause}); see docs/gpu.md, "
                "or use --device cpu"
            ) from None
        self.name: str = gpu.name
        self.capability: tuple[int, int] = gpu.major, gpu.minor
        if self.capability < _MIN_CAPABILITY:
            raise SetupError(
                f"the {gpu.name} has compute capability {gpu.major}.{gpu.minor}, "
                f"and the kernels need {_MIN_CAPABILITY[0]}.{_MIN_CAPABILITY[1]}; use --device cpu"
            )
        self.processors: int = gpu.multi_processor_count
        # Some images turn TF32 on, which would round float32 and so spoil the checks' reference.
        torch.set_float32_matmul_precision("highest")
        try:
            self.attach()
        except RuntimeError as error:  # such as a GPU too full for one more context
            cause = str(error).partition("\n")[0]
            raise SetupError(f"cannot use the {gpu.name} ({cause}); see `nvidia-smi`") from None

    def attach(self) -> None:
        """Make the GPU and its context current in the calling thread, which begins on GPU 0.

        Triton, UCX and the calls below use the current GPU, so this must precede them all.
        """
        torch.cuda.set_device(self.device)
        torch.cuda.synchronize(self.device)

    def use_own_stream(self) -> None:
        """Give the calling thread a stream that neither waits for the others nor holds them up."""
        self.attach()
        torch.cuda.set_stream(torch.cuda.Stream())

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def free_and_total(self) -> tuple[int, int]:
        """Return the free and total bytes of the whole GPU, which other processes may share."""
        return torch.cuda.mem_get_info(self.device)

    def peak(self, work: Callable[[], object]) -> int:
        """Run the work, release torch's unused memory, and return the peak bytes reserved."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        work()
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_reserved()

    def held(self) -> int:
        return torch.cuda.memory_reserved()

    def launch(self, work: Callable[[], None]) -> None:
        """Run work that only enqueues kernels and copies, which touch their memory later."""
        work()

    def event(self) -> Event:
        """Record an event that completes when all work launched so far has run."""
        event = torch.cuda.Event()
        event.record()
        return event

    def graph_pool(self) -> Any:
        """Return a memory pool and a capture stream for graphs that are all freed together.

        Freeing any one graph frees the cuBLAS memory of the stream that it was captured on.
        """
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Work, pool: Any) -> Work:
        """Capture the work as a graph. Its outputs are valid until the pool's next graph runs."""
        memory, stream = pool
        torch.cuda.synchronize()
        graph, gc_was_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        with torch.cuda.stream(stream):  # which a capture that fails would leave current
            work()  # compiles, and lets cuBLAS set itself up for this stream
            gc.disable()  # freeing an older graph during a capture would invalidate the capture
            try:
                # The mode lets other threads, UCX's among them, go on calling CUDA.
                with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                    outputs = work()
            finally:
                if gc_was_enabled:
                    gc.enable()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay

    def seconds(self, work: Callable[[], object]) -> float:
        """Time the work as a graph, so that launches cost nothing. The best round counts."""

        def without_outputs() -> Sequence[Tensor]:
            work()
            return ()

        replay, times = self.capture(without_outputs, self.graph_pool()), []
        for _ in range(_TIMED_ROUNDS):
            began = time.perf_counter()
            for _ in range(_REPLAYS):
                replay()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - began) / _REPLAYS)
        return min(times)
