"""KV pages as entries of a folder. Each shard of a page is one, so any degree can read them."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from torch import Tensor

from stage.cache.layout import PageLayout
from stage.cache.page_pool import PageName
from stage.collectives import Partition
from stage.scheduler.sources.copier import Search
from stage.tiers.folder import EntryFolder

_FORMAT_VERSION = 1  # raise it with any change to what a page's bytes mean


class DiskPages:
    """One rank's view of the pages on a disk. Rank 0's is also the scheduler's `Disk`."""

    def __init__(
        self,
        folder: EntryFolder,
        meaning: Mapping[str, object],
        whole_page: PageLayout,
        partition: Partition,
    ) -> None:
        """`meaning` holds all that decides a page's bytes, apart from its name."""
        self._folder, self.max_bytes, self.epoch = folder, folder.max_bytes, 0
        self._root = hashlib.sha256(json.dumps([_FORMAT_VERSION, meaning], sort_keys=True).encode())
        self._all_shards, self._own_shards = (
            range(whole_page.shards),
            partition.of(whole_page.shards),
        )
        self._shard_bytes = whole_page.page_bytes // whole_page.shards
        self.publish = folder.publish
        self._lookups = ThreadPoolExecutor(1, "disk lookups")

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
        touch = partial(self._folder.touch, size=self._shard_bytes, stamp_ns=stamp_ns)
        return all(touch(self._key(name, shard)) for shard in self._own_shards)

    def read(self, name: PageName, page: Tensor) -> bool:
        return all(self._folder.read(key, shard) for key, shard in self._shards(name, page))

    def write(self, name: PageName, page: Tensor, stamp_ns: int) -> bool:
        shards = self._shards(name, page)
        return all(self._folder.write(key, shard, stamp_ns) for key, shard in shards)

    def _has(self, name: PageName) -> bool:
        keys = (self._key(name, shard) for shard in self._all_shards)
        return all(self._folder.has(key, self._shard_bytes) for key in keys)

    def _shards(self, name: PageName, page: Tensor) -> list[tuple[bytes, memoryview]]:
        rows = page.numpy().reshape(len(self._own_shards), -1)
        pairs = zip(self._own_shards, rows, strict=True)
        return [(self._key(name, shard), row.data) for shard, row in pairs]

    def _key(self, name: PageName, shard: int) -> bytes:
        (key := self._root.copy()).update(b"%d %d %b" % (shard, *name))
        return key.digest()
