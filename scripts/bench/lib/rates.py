"""The rates that bound a kernel on this CPU."""

import timeit
from collections.abc import Callable

import torch

from stage.kernels.cpu import memory


def best_rate(amount: float, work: Callable[[], object]) -> float:
    return amount / min(timeit.repeat(work, repeat=5, number=1))


def memory_rate() -> float:
    """Return the bytes a second of a sequential read by one thread."""
    block = memory.allocate((2**27,), torch.int32).fill_(1).numpy()
    return best_rate(block.nbytes, block.max)
