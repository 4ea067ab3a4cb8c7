"""A cache of a bounded size, which threads may share."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

_ENTRY_BYTES = 512  # for an entry's key, its small objects and its place in the table


class LruCache:
    """When it is full, it drops the least recently used."""

    def __init__(self, max_bytes: int) -> None:
        self.used_bytes, self._max_bytes = 0, max_bytes
        self._entries = OrderedDict[Hashable, tuple[Any, int]]()  # each with its size
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        return None

    def put(self, key: Hashable, value: object, size: int) -> None:
        size += _ENTRY_BYTES
        with self._lock:
            if size <= self._max_bytes and key not in self._entries:
                self._entries[key] = value, size
                self.used_bytes += size
            while self.used_bytes > self._max_bytes:
                self.used_bytes -= self._entries.popitem(last=False)[1][1]
