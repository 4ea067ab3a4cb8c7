"""Pinned host memory, which a GPU can copy from and to without blocking the host."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor

_MIN_BYTES = 2**16


class PinnedPool:
    """The pool reuses pinned blocks, because pinning is slow. Block sizes are powers of two."""

    def __init__(self, pin: Callable[[int], Tensor]) -> None:
        self._pin = pin
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def allocate(self, min_size: int) -> Tensor:
        size = max(_MIN_BYTES, 1 << (min_size - 1).bit_length())
        return self._free[size].pop() if self._free[size] else self._pin(size)

    def free(self, blocks: Iterable[Tensor]) -> None:
        """Return blocks to the pool. An event must have shown that all their copies are done."""
        for block in blocks:
            self._free[len(block)].append(block)
