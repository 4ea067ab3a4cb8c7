"""A queue between threads that can be waited for together with sockets."""

import os
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self._eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._is_signalled = False

    def fileno(self) -> int:
        """Return a file descriptor that is readable whenever there is an item to take."""
        return self._eventfd

    def put(self, item: Item) -> None:
        self._items.append(item)
        os.eventfd_write(self._eventfd, 1)
        self._is_signalled = True

    def take_all(self) -> list[Item]:
        if not (self._is_signalled or self._items):  # the engine asks before every step
            return []
        self._is_signalled = False
        with suppress(BlockingIOError):
            os.eventfd_read(self._eventfd)  # reset first, so an item put meanwhile signals again
        return [self._items.popleft() for _ in range(len(self._items))]
