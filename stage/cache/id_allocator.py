"""Accounting for numbered things: pages and slots."""

import heapq
from collections.abc import Iterable


class IdAllocator:
    """Hands out the lowest free numbers, which keeps pages adjacent and touched memory small."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._free_ids = list(range(total))
        self._held: set[int] = set()

    @property
    def num_free(self) -> int:
        return len(self._free_ids)

    @property
    def num_used(self) -> int:
        return len(self._held)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_free
        numbers = [heapq.heappop(self._free_ids) for _ in range(count)]
        self._held.update(numbers)
        return numbers

    def free(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._held.remove(number)  # raises on a second free, before it can do harm
            heapq.heappush(self._free_ids, number)
