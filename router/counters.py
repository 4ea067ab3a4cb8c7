"""The counts that all routers share, so that each limit holds for the whole server."""

import mmap
from enum import IntEnum
from typing import Self

from transport.shared_file import create_shared_file

_CELL_BYTES = 8


class Resource(IntEnum):
    CONNECTIONS, UPLOAD_BYTES, SEQUENCES, PROMPT_TOKENS, LOGPROBS = range(5)


_IS_VACANT = len(Resource)  # the last cell of a row, which is 1 while its router is missing
_ROW_CELLS = _IS_VACANT + 1


class SharedCounters:
    """The counters lie in shared memory. Each router writes only its own row, so none locks."""

    def __init__(self, descriptor: int, row: int) -> None:
        self.descriptor, self._first = descriptor, row * _ROW_CELLS
        self._cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")

    @classmethod
    def create(cls, routers: int = 1) -> Self:
        return cls(create_shared_file("counters", routers * _ROW_CELLS * _CELL_BYTES), 0)

    def add(self, resource: Resource, amount: int) -> None:
        self._cells[self._first + resource] += amount

    def own(self, resource: Resource) -> int:
        return self._cells[self._first + resource]

    def total(self, resource: Resource) -> int:
        return sum(self._cells[resource::_ROW_CELLS])

    def least(self, resource: Resource) -> int:
        """Return the least that any router holds, leaving out those that are missing."""
        rows = zip(
            self._cells[resource::_ROW_CELLS], self._cells[_IS_VACANT::_ROW_CELLS], strict=True
        )
        return min((amount for amount, is_vacant in rows if not is_vacant), default=0)

    def occupy(self) -> None:
        """Show the other routers that this one now takes connections."""
        self._cells[self._first + _IS_VACANT] = 0

    def clear(self, row: int) -> None:
        """Release all that a router held when it ended. Its row is vacant until `occupy`."""
        self._cells[row * _ROW_CELLS + _IS_VACANT] = 1
        for resource in Resource:
            self._cells[row * _ROW_CELLS + resource] = 0
