"""The counts that all routers share, so that each limit holds for the whole server."""

import mmap
from collections.abc import Mapping
from enum import IntEnum
from typing import Self

from transport.shared_file import create_shared_file

_CELL_BYTES = 8


class Resource(IntEnum):
    CONNECTIONS, UPLOAD_BYTES, SEQUENCES, PROMPT_TOKENS, LOGPROBS, RUNNING = range(6)
    # These are no counts, but tell of a tenant's next to run. The time is in microseconds, or 0.
    NEXT_PRIORITY, NEXT_ARRIVAL = 6, 7


_IS_VACANT = 0  # the first cell of a row, which is 1 while its router is missing


class SharedCounters:
    """The counters lie in shared memory. Each router writes only its own row, so none locks.

    A row has the counts of all tenants together, which go by None, and then those of each.
    """

    def __init__(self, descriptor: int, row: int, weights: Mapping[str, float] = {"": 1}) -> None:
        self.descriptor, self._weights = descriptor, weights
        self._starts = {name: 1 + at * len(Resource) for at, name in enumerate([None, *weights])}
        self._row_cells = _row_cells(weights)
        self._cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._own = self._cells[row * self._row_cells : (row + 1) * self._row_cells]

    @classmethod
    def create(cls, routers: int = 1, weights: Mapping[str, float] = {"": 1}) -> Self:
        size = routers * _row_cells(weights) * _CELL_BYTES
        return cls(create_shared_file("counters", size), 0, weights)

    def add(self, resource: Resource, amount: int, tenant: str | None = None) -> None:
        self._own[self._starts[None] + resource] += amount
        if tenant is not None:
            self._own[self._starts[tenant] + resource] += amount

    def put(self, resource: Resource, value: int, tenant: str) -> None:
        self._own[self._starts[tenant] + resource] = value

    def own(self, resource: Resource) -> int:
        return self._own[self._starts[None] + resource]

    def of_each_router(self, resource: Resource, tenant: str | None = None) -> memoryview:
        return self._cells[self._starts[tenant] + resource :: self._row_cells]

    def total(self, resource: Resource, tenant: str | None = None) -> int:
        return sum(self.of_each_router(resource, tenant))

    def refuses(self, resource: Resource, limit: int, tenant: str, latest: int = 0) -> bool:
        """Tell whether a tenant has taken too much with its `latest` amount, which is counted.

        So that none can lock another out, a limit is passed only for the tenant that held the most
        for its weight, or that is over it alone, and never for one that held nothing.
        """
        if self.total(resource) <= limit or (own := self.total(resource, tenant)) <= latest:
            return False
        share = (own - latest) / self._weights[tenant]
        others = ((name, weight) for name, weight in self._weights.items() if name != tenant)
        return own > limit or all(self.total(resource, name) <= share * w for name, w in others)

    def least(self, resource: Resource) -> int:
        """Return the least that any router holds, leaving out those that are missing."""
        vacancies = self._cells[_IS_VACANT :: self._row_cells]
        rows = zip(self.of_each_router(resource), vacancies, strict=True)
        return min((amount for amount, is_vacant in rows if not is_vacant), default=0)

    def occupy(self) -> None:
        """Show the other routers that this one now takes connections."""
        self._own[_IS_VACANT] = 0

    def clear(self, row: int) -> None:
        """Release all that a router held when it ended. Its row is vacant until `occupy`."""
        for at in range(self._row_cells):
            self._cells[row * self._row_cells + at] = at == _IS_VACANT


def _row_cells(weights: Mapping[str, float]) -> int:
    return 1 + (1 + len(weights)) * len(Resource)
