"""Allocates KV pages, counts their references and keeps the prefix cache."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import filterfalse

from stage.api import HASH_BYTES, TierUsage, snapshot_name
from stage.cache.eviction import EvictionOrder, ReuseHistory
from stage.cache.id_allocator import IdAllocator

PageName = tuple[int, bytes]  # a cache group, and the hash of the prefix that the page ends


class PagePool:
    """A cached page that nobody holds counts as free."""

    def __init__(self, total: int, groups: int, history: ReuseHistory) -> None:
        self.total = total
        self.cached: list[dict[bytes, int]] = [{} for _ in range(groups)]  # pages by their hashes
        self.spare: set[int] = set()  # cached pages that another worker is meant to keep
        self._stored: set[int] = set()
        self._uncached = IdAllocator(total)
        self._ref_counts: Counter[int] = Counter()
        self._evictable = EvictionOrder(total, history)
        self._name_of: dict[int, PageName] = {}
        self._changed: set[PageName] = set()  # not yet reported; a second change cancels one

    @property
    def num_free(self) -> int:
        return self._uncached.num_free + len(self._evictable.pages)

    @property
    def num_used(self) -> int:
        return len(self._ref_counts)

    def usage(self, page_bytes: int) -> TierUsage:
        """Return the bytes of the pages that are held or cached, and those of all."""
        return TierUsage(self._uncached.num_used * page_bytes, self.total * page_bytes)

    def find(self, name: PageName) -> int | None:
        return self.cached[name[0]].get(name[1])

    def num_evictable(self, pages: Iterable[int]) -> int:
        return len(self._evictable.pages.keys() & pages)

    def freed_by(self, pages: Iterable[int]) -> set[int]:
        """Return the pages that would become free if these references were dropped."""
        return {page for page, times in Counter(pages).items() if self._ref_counts[page] == times}

    def hold(self, pages: Collection[int]) -> None:
        """Add a reference to pages that are cached or held already."""
        evictable = self._evictable.pages
        for page in evictable.keys() & pages:
            del evictable[page]
        self._ref_counts.update(pages)

    def allocate(self, count: int) -> list[int]:
        while self._uncached.num_free < count:
            self._evict(self._evictable.choose())
        pages = self._uncached.allocate(count)
        self._ref_counts.update(pages)
        return pages

    def free(self, pages: Iterable[int]) -> None:
        """Drop a reference to each page. They are in the order of their tokens."""
        ref_counts, unheld = self._ref_counts, list[int]()
        for page in pages:
            if count := ref_counts.pop(page) - 1:
                ref_counts[page] = count
            else:
                unheld.append(page)
        if unheld:
            self._uncached.free(filterfalse(self._name_of.__contains__, unheld))
            self._release(list(filter(self._name_of.__contains__, unheld)))

    def expect(self, pages: Iterable[int], interval: int | None) -> None:
        """Say when the cached ones among these pages will be used again, if that is known."""
        self._evictable.expect(cached := list(filter(self._name_of.__contains__, pages)), interval)
        self._release(list(filter(self._evictable.pages.__contains__, cached)))

    def expire(self, pages: list[int]) -> None:
        """Have these cached pages evicted before all others, unless they are expected again."""
        self._evictable.expire(pages)
        self._release(list(filter(self._evictable.pages.__contains__, pages)))

    def is_expired(self, page: int) -> bool:
        return self._evictable.is_expired(page)

    def mark_stored(self, pages: Iterable[int]) -> None:
        """Note that a tier has these pages too."""
        self._stored.update(filter(self._name_of.__contains__, pages))

    def cache(self, pages: Mapping[PageName, int], is_spare: bool) -> None:
        """Cache held pages that nobody will write to again. Each replaces an unheld copy."""
        for name, page in pages.items():
            group, prefix_hash = name
            if (older := self.find(name)) is not None and older in self._evictable.pages:
                self._evict(older)
            if prefix_hash not in self.cached[group]:
                self.cached[group][prefix_hash], self._name_of[page] = page, name
                self._record_change(name)
                if is_spare:
                    self.spare.add(page)

    def clear_cache(self) -> None:
        """Forget every cached prefix. A page that is held stays with those that hold it."""
        for page in list(self._name_of):
            self._evict(page)

    @property
    def announced(self) -> list[bytes]:
        """All the names that `take_cache_events` has reported as cached, or is about to."""
        return [name[1] for name in self._name_of.values() if _is_announced(name)]

    def take_cache_events(self) -> dict[bytes, bool]:
        """Return the names that have been cached (True) or evicted (False) lately.

        They are those of the first group's pages, and one for each snapshot.
        """
        changed, self._changed = self._changed, set()
        return {name: name in self.cached[group] for group, name in changed}

    def _release(self, pages: list[int]) -> None:
        spare = self.spare.intersection(pages) | self._stored.intersection(pages)
        self._evictable.add(pages, spare)

    def _evict(self, page: int) -> None:
        group, prefix_hash = name = self._name_of.pop(page)
        del self.cached[group][prefix_hash]
        self._record_change(name)
        self._evictable.forget(page)
        self.spare.discard(page)
        self._stored.discard(page)
        if page not in self._ref_counts:
            self._uncached.free([page])

    def _record_change(self, name: PageName) -> None:
        if _is_announced(name):
            self._changed ^= {name}


def _is_announced(name: PageName) -> bool:
    return name[0] == 0 or name[1] == snapshot_name(name[1][:HASH_BYTES])
