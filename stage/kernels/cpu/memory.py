"""Memory in huge pages. Kernels read weights and KV far faster than small pages can be mapped."""

import math
import mmap
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.kernels.weight_memory import WeightMemory

_HUGE_PAGE = 2**21
_CACHE_LINE = 64
_SLAB = 2**28


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor of zeros, which takes up memory only where it is touched."""
    size = math.prod(shape) * dtype.itemsize
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        with suppress(OSError):  # Linux may be built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE
    return raw[start : start + size].view(dtype).view(shape)


class Arena(WeightMemory):
    """An arena lays weights end to end, in about the order in which a pass reads them."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._free = torch.empty(0, dtype=torch.uint8)
        self._successor = np.zeros(3, np.intp)

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = allocate((max(size, _SLAB),), torch.uint8)
        block, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return block.view(dtype).view(shape)

    def link(self, panels: Tensor) -> NDArray[np.intp]:
        """Make these panels the successor of the last, so that a matmul can prefetch for the next.

        Return their own successor as (address, stride, count), which is themselves for now.
        """
        self._successor[:] = panels.data_ptr(), panels[0].nbytes, len(panels)
        self._successor = self._successor.copy()
        return self._successor
