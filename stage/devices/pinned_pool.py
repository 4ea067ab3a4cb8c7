"""Pinned host memory, which a GPU can copy from and to while the host goes on."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor

_SMALLEST = 2**16


class PinnedPool:
    """Pinning is slow, so blocks are kept. Their sizes are powers of two."""

    def __init__(self, pin: Callable[[int], Tensor]) -> None:
        self._pin = pin
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def allocate(self, least: int) -> Tensor:
        size = max(_SMALLEST, 1 << (least - 1).bit_length())
        return self._free[size].pop() if self._free[size] else self._pin(size)

    def free(self, blocks: Iterable[Tensor]) -> None:
        """Only after an event has shown that the copies which use them have run."""
        for block in blocks:
            self._free[len(block)].append(block)
