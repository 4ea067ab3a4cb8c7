"""Every call into CUDA. The rest of the GPU path is plain torch, so tests can run it on a CPU."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from stage.api import SetupError

Work = Callable[[], Sequence[Tensor]]

_OLDEST = 8, 0  # the first with bfloat16 and asynchronous copies, and the oldest that Triton serves


class CudaEvent(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class CudaRuntime:
    """The first visible GPU. All work goes to the current stream, and so runs in order."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise SetupError(f"torch {torch.__version__} finds no GPU; use --device cpu")
        self.device = torch.device("cuda", 0)
        found = torch.cuda.get_device_properties(self.device)
        if (found.major, found.minor) < _OLDEST:
            raise SetupError(
                f"the {found.name} has compute capability {found.major}.{found.minor}, "
                f"and the kernels need {_OLDEST[0]}.{_OLDEST[1]}; use --device cpu"
            )
        self.processors: int = found.multi_processor_count
        try:
            self.attach()
        except RuntimeError as error:  # such as a GPU too full for one more context
            cause = str(error).partition("\n")[0]
            raise SetupError(f"cannot use the {found.name} ({cause}); see `nvidia-smi`") from None

    def attach(self) -> None:
        """A call that needs the GPU's context, and so makes it current in the calling thread."""
        torch.cuda.synchronize(self.device)

    # Memory.

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def free_and_total(self) -> tuple[int, int]:
        """Bytes of the whole GPU, which other processes may share."""
        return torch.cuda.mem_get_info(self.device)

    def peak(self, work: Callable[[], object]) -> int:
        """The most bytes that torch holds during the work. What it left unused is given back."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        work()
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_reserved()

    def held(self) -> int:
        return torch.cuda.memory_reserved()

    # The stream.

    def launch(self, work: Callable[[], None]) -> None:
        """The work only queues kernels and copies. They touch their memory at some later time."""
        work()

    def event(self) -> CudaEvent:
        """One that completes when all that has been launched has run."""
        event = torch.cuda.Event()
        event.record()
        return event

    def graph_pool(self) -> Any:
        """For graphs that live and die together. Freeing one frees its stream's cuBLAS memory."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Work, pool: Any) -> Work:
        """The result's outputs last until the next graph of the same pool runs."""
        memory, stream = pool
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            work()  # compiles, and lets cuBLAS set itself up for this stream
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # to free an older graph in the middle of a capture would spoil it
        try:
            # The mode lets other threads, UCX's among them, go on calling CUDA.
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                outputs = work()
        finally:
            if collects:
                gc.enable()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay
