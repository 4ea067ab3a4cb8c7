"""Allocates and frees the ids of pages or slots."""

import heapq
from collections.abc import Iterable


class IdAllocator:
    """Hands out the lowest free ids, which keeps pages adjacent and touched memory small."""

    def __init__(self, total: int, first: int = 0) -> None:
        self.total = total
        self._free_ids = list(range(first, first + total))
        self._held: set[int] = set()

    @property
    def num_free(self) -> int:
        return len(self._free_ids)

    @property
    def num_used(self) -> int:
        return len(self._held)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_free
        ids = [heapq.heappop(self._free_ids) for _ in range(count)]
        self._held.update(ids)
        return ids

    def free(self, ids: Iterable[int]) -> None:
        for each in ids:
            self._held.remove(each)  # raises on a second free, before it can do harm
            heapq.heappush(self._free_ids, each)
