"""Host memory and a disk as sources of pages. A tier also stores what the pool caches."""

import math
from abc import abstractmethod
from collections.abc import Callable, Container, Iterable
from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import compress, islice
from operator import not_
from typing import NamedTuple

from stage.api import TierUsage
from stage.cache.eviction import ReuseHistory
from stage.cache.groups import CacheGroups
from stage.cache.page_pool import PageName, PagePool
from stage.scheduler.sequence import Sequence
from stage.scheduler.sources.base import LoadCost, LoadId, PageSource
from stage.scheduler.sources.copier import Copier, CopyEnded, Disk, DiskCopy, HostCopy

_HOST_BYTES_PER_S, _DISK_BYTES_PER_S = 8e9, 1e9
_FIXED_S = 0.001
_AVOID_S, _MARK_INTERVAL_S = 30, 60
_MAX_KNOWN = 2**20  # of a disk's entries, in each cache group


class Tier(PageSource):
    def __init__(self, copier: Copier, page_s: float) -> None:
        self.cost, self._copier = LoadCost(_FIXED_S, page_s), copier

    @property
    @abstractmethod
    def usage(self) -> TierUsage: ...

    @abstractmethod
    def store(
        self, pages: dict[PageName, int], reuse_interval: int | None, is_final: bool
    ) -> tuple[int, list[int]] | None:
        """Start storing cached pages, and return the copy and the pages that it reads, if any.

        A sequence offers its pages as it computes them, and all of them again when it ends.
        """

    @abstractmethod
    def on_ended(self, ended: CopyEnded) -> None: ...

    @abstractmethod
    def reset(self, epoch: int) -> None:
        """Forget all pages, also those of the copies that have not ended."""

    def cancel(self, load_id: LoadId) -> None:
        self._copier.cancel(int(load_id))


class _HostCopy(NamedTuple):
    held: list[int]  # the host's pages
    names: list[PageName]  # that they get when a store ends
    reuse_interval: int | None


class HostTier(Tier):
    """Host memory is a second pool, with the same accounting and eviction as the first."""

    name = "host"

    def __init__(
        self, copier: Copier, pages: int, page_bytes: int, groups: int, history: ReuseHistory
    ) -> None:
        super().__init__(copier, page_bytes / _HOST_BYTES_PER_S)
        self.pool, self._page_bytes = PagePool(pages, groups, history), page_bytes
        self._copies: dict[int, _HostCopy] = {}
        self._on_their_way: set[PageName] = set()

    @property
    def usage(self) -> TierUsage:
        return self.pool.usage(self._page_bytes)

    def claims(self, sequence: Sequence) -> Items[Container[bytes]]:
        return self.pool.cached

    def load(self, sequence: Sequence, names: list[PageName], pages: list[int]) -> LoadId:
        self.pool.hold(held := [self.pool.cached[group][each] for group, each in names])
        number = self._copier.start(HostCopy(is_load=True, pages=pages, host_pages=held))
        self._copies[number] = _HostCopy(held, [], None)
        return number

    def store(
        self, pages: dict[PageName, int], reuse_interval: int | None, is_final: bool
    ) -> tuple[int, list[int]] | None:
        pool, found = self.pool, {name: self.pool.find(name) for name in pages}
        pool.hold(present := [page for page in found.values() if page is not None])
        absent = (n for n, page in found.items() if page is None and n not in self._on_their_way)
        names = list(islice(absent, pool.num_free))
        held, read = pool.allocate(len(names)), [pages[name] for name in names]
        pool.expect(present, reuse_interval)
        pool.free(present)
        if not names:
            return None
        number = self._copier.start(HostCopy(is_load=False, pages=read, host_pages=held))
        self._copies[number] = _HostCopy(held, names, reuse_interval)
        self._on_their_way.update(names)
        return number, read

    def on_ended(self, ended: CopyEnded) -> None:
        held, names, reuse_interval = self._copies.pop(ended.number)
        self._on_their_way.difference_update(names)
        stored = dict(compress(zip(names, held, strict=False), ended.done))
        self.pool.cache(stored, is_spare=False)
        self.pool.expect(list(stored.values()), reuse_interval)
        self.pool.free(held)

    def reset(self, epoch: int) -> None:
        self.pool.clear_cache()
        self._on_their_way.clear()
        for copy in self._copies.values():
            copy.names.clear()


@dataclass(frozen=True)
class _Asking:
    """This container asks the disk about each hash that is not known to be at hand."""

    group: int
    at_hand: tuple[Container[bytes], ...]
    is_on_disk: Callable[[PageName], bool]
    found: dict[PageName, None]

    def __contains__(self, prefix_hash: object) -> bool:
        assert isinstance(prefix_hash, bytes)
        name = self.group, prefix_hash
        if name in self.found or any(prefix_hash in each for each in self.at_hand):
            return True
        if is_there := self.is_on_disk(name):
            self.found[name] = None
        return is_there


class Lookup(NamedTuple):
    search: Future[None]
    found: dict[PageName, None]


class DiskTier(Tier):
    """Other workers write to the folder too, so the tier has to look up what is there."""

    name = "disk"

    def __init__(
        self,
        copier: Copier,
        disk: Disk,
        groups: CacheGroups,
        page_bytes: int,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(copier, page_bytes / _DISK_BYTES_PER_S)
        self._disk, self._groups, self._clock = disk, groups, clock
        # The entries that were there, each with the time at which this worker marked it as used.
        self._known: list[dict[bytes, float]] = [{} for _ in groups.kinds]
        self._copies: dict[int, DiskCopy] = {}
        self._avoided_until = -math.inf

    @property
    def usage(self) -> TierUsage:
        return TierUsage(self._disk.used_bytes, self._disk.max_bytes)

    @property
    def is_avoided(self) -> bool:
        return self._clock() < self._avoided_until

    def avoid(self) -> None:
        """Have no request wait for the disk for a while, since one has waited in vain."""
        self._avoided_until = self._clock() + _AVOID_S

    def claims(self, sequence: Sequence) -> Items[Container[bytes]]:
        return () if self.is_avoided else self._known

    def look_up(self, hashes: list[bytes], cached: Items[Container[bytes]]) -> Lookup:
        """Start a search for the pages that would lengthen a hit."""
        found = dict[PageName, None]()

        def search(is_on_disk: Callable[[PageName], bool]) -> None:
            at_hand = enumerate(zip(cached, self._known, strict=True))
            asking = [_Asking(group, each, is_on_disk, found) for group, each in at_hand]
            self._groups.longest_hit(hashes, asking)

        return Lookup(self._disk.look_up(search), found)

    def learn(self, lookup: Lookup) -> None:
        self._remember(lookup.found, marked_at=-math.inf)

    def load(self, sequence: Sequence, names: list[PageName], pages: list[int]) -> LoadId:
        copy = DiskCopy(is_load=True, pages=pages, names=names)
        self._copies[number := self._copier.start(copy)] = copy
        return number

    def store(
        self, pages: dict[PageName, int], reuse_interval: int | None, is_final: bool
    ) -> tuple[int, list[int]] | None:
        if is_final:  # marking every entry at every turn would crowd out the writes
            known, stale = self._known, self._clock() - _MARK_INTERVAL_S
            pages = {n: page for n, page in pages.items() if known[n[0]].get(n[1], stale) <= stale}
        if not pages:
            return None
        copy = DiskCopy(False, list(pages.values()), list(pages), overwrites=not is_final)
        self._copies[number := self._copier.start(copy)] = copy
        return number, copy.pages

    def on_ended(self, ended: CopyEnded) -> None:
        if not (copy := self._copies.pop(ended.number, None)):
            return
        if not copy.is_load:
            self._remember(compress(copy.names, ended.done), marked_at=self._clock())
            return
        for group, prefix_hash in compress(copy.names, map(not_, ended.done)):
            self._known[group].pop(prefix_hash, None)

    def reset(self, epoch: int) -> None:
        """Old entries are left to age, since no page of the new epoch has one of their names."""
        self._disk.save_epoch(epoch)
        self._copies.clear()
        for known in self._known:
            known.clear()

    def _remember(self, names: Iterable[PageName], marked_at: float) -> None:
        for group, prefix_hash in names:
            self._known[group].pop(prefix_hash, None)
            self._known[group][prefix_hash] = marked_at
        for known in self._known:
            if len(known) > _MAX_KNOWN:
                for oldest in list(islice(known, _MAX_KNOWN // 8)):
                    del known[oldest]
