"""KV pages as entries of a folder. Each part of a page is one, so any degree can read them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from torch import Tensor

from stage.api import HASH_BYTES
from stage.cache.page_pool import PageName
from stage.collectives import PageCut, Partition
from stage.scheduler.sources.copier import Search
from stage.tiers.folder import EntryFolder

_FORMAT_VERSION = 1  # raise it with any change to what a page's bytes mean


class DiskPages:
    """One rank's view of the pages on a disk. Rank 0's is also the scheduler's `Disk`."""

    def __init__(
        self,
        folder: EntryFolder,
        meaning: Mapping[str, object],
        cut: PageCut,
        part_bytes: int,
        partition: Partition,
    ) -> None:
        """`meaning` holds all that decides a page's bytes, apart from its name."""
        self._folder, self.max_bytes, self.epoch = folder, folder.max_bytes, 0
        self.set_meaning(meaning)
        self._cut, self._part_bytes, self._partition = cut, part_bytes, partition
        self.publish = folder.publish
        self._lookups = ThreadPoolExecutor(1, "disk lookups")

    def set_meaning(self, meaning: Mapping[str, object]) -> None:
        self._root = hashlib.sha256(json.dumps([_FORMAT_VERSION, meaning], sort_keys=True).encode())

    def resume(self) -> None:
        """Take over what an earlier cluster has left. Its limit may have been a higher one."""
        self.epoch = self._folder.raise_epoch(0)
        self._folder.sweep(self.max_bytes)

    @property
    def used_bytes(self) -> int:
        return self._folder.used_bytes

    def look_up(self, search: Search) -> Future[None]:
        return self._lookups.submit(search, self._has)

    def save_epoch(self, epoch: int) -> None:
        self._lookups.submit(self._folder.raise_epoch, epoch)

    def touch(self, name: PageName, stamp_ns: int) -> bool:
        touch = partial(self._folder.touch, size=self._part_bytes, stamp_ns=stamp_ns)
        return all(map(touch, self._keys(name, self._partition)))

    def read(self, name: PageName, page: Tensor) -> bool:
        return all(self._folder.read(key, part) for key, part in self._parts(name, page))

    def write(self, name: PageName, page: Tensor, stamp_ns: int) -> bool:
        return all(self._folder.write(key, part, stamp_ns) for key, part in self._parts(name, page))

    def _has(self, name: PageName) -> bool:
        return all(self._folder.has(key, self._part_bytes) for key in self._keys(name, Partition()))

    def _parts(self, name: PageName, page: Tensor) -> list[tuple[bytes, memoryview]]:
        rows = page.numpy().reshape(-1, self._part_bytes)
        pairs = zip(self._keys(name, self._partition), rows, strict=False)
        return [(key, row.data) for key, row in pairs]

    def _keys(self, name: PageName, partition: Partition) -> Iterator[bytes]:
        """Yield the keys of a rank's parts of a page. A snapshot's pages have longer names."""
        for part in self._cut.held(partition, is_state=len(name[1]) > HASH_BYTES):
            (key := self._root.copy()).update(b"%d %d %b" % (part, *name))
            yield key.digest()
