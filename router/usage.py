"""What the routers hold together, so that a limit is the whole server's."""

import mmap
from enum import IntEnum
from typing import Self

from transport.shared_file import create_shared_file

_CELL_BYTES = 8


class Resource(IntEnum):
    CONNECTIONS, UPLOAD_BYTES, SEQUENCES, PROMPT_TOKENS, PROMPT_LOGPROBS = range(5)


class Usage:
    """A table in shared memory. Each router writes only its own row, so there is no lock."""

    def __init__(self, descriptor: int, row: int) -> None:
        self.descriptor, self._first = descriptor, row * len(Resource)
        self._cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")

    @classmethod
    def create(cls, routers: int = 1) -> Self:
        return cls(create_shared_file("usage", routers * len(Resource) * _CELL_BYTES), 0)

    def add(self, resource: Resource, amount: int) -> None:
        self._cells[self._first + resource] += amount

    def own(self, resource: Resource) -> int:
        return self._cells[self._first + resource]

    def total(self, resource: Resource) -> int:
        return sum(self._cells[resource :: len(Resource)])

    def least(self, resource: Resource) -> int:
        return min(self._cells[resource :: len(Resource)])

    def clear(self, row: int) -> None:
        """Release all that a router held when it ended."""
        for resource in Resource:
            self._cells[row * len(Resource) + resource] = 0
