"""Memory in huge pages. Kernels sweep weights and KV far faster than small pages can be mapped."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_CACHE_LINE = 64
_SLAB = 2**28


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros, which take up memory only once they are touched."""
    size = math.prod(shape) * dtype.itemsize
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE
    return raw[start : start + size].view(dtype).view(shape)


class Arena:
    """Lays weights end to end, so that a matmul's last prefetches serve the one after it."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes
        if size > len(self._spare):
            self._spare = allocate((max(size, _SLAB),), torch.uint8)
        place, self._spare = self._spare[:size], self._spare[size + -size % _CACHE_LINE :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
