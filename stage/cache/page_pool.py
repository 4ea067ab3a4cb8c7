"""Allocates KV pages, counts their references and keeps the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence

from stage.cache.id_allocator import IdAllocator
from stage.cache.page_tables import NO_PAGE


class PagePool:
    """A cached page that nobody holds counts as free. The least recently used is evicted first."""

    def __init__(self, total: int, groups: int = 1) -> None:
        self.total = total
        self.cached: list[dict[bytes, int]] = [{} for _ in range(groups)]  # pages by their hashes
        self._uncached = IdAllocator(total)
        self._ref_counts: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._key_of: dict[int, tuple[int, bytes]] = {}  # a cached page's group and hash
        self._changed: set[bytes] = set()  # since `take_cache_events`; a second change cancels one

    @property
    def num_free(self) -> int:
        return self._uncached.num_free + len(self._evictable)

    @property
    def num_used(self) -> int:
        return len(self._ref_counts)

    def num_evictable(self, pages: Iterable[int]) -> int:
        return len(self._evictable.keys() & pages)

    def freed_by(self, pages: Iterable[int]) -> set[int]:
        """Return the pages that would become free if these references were dropped."""
        return {page for page, times in Counter(pages).items() if self._ref_counts[page] == times}

    def hold(self, pages: Collection[int]) -> None:
        """Add a reference to pages that are cached or held already."""
        for page in self._evictable.keys() & pages:
            del self._evictable[page]
        self._ref_counts.update(pages)

    def allocate(self, count: int) -> list[int]:
        while self._uncached.num_free < count:
            self._evict(next(iter(self._evictable)))
        pages = self._uncached.allocate(count)
        self._ref_counts.update(pages)
        return pages

    def free(self, pages: Sequence[int]) -> None:
        ref_counts = self._ref_counts
        for page in reversed(pages):  # so that a prefix outlives its continuations
            if count := ref_counts.pop(page) - 1:
                ref_counts[page] = count
            elif page in self._key_of:
                self._evictable[page] = None
            else:
                self._uncached.free([page])

    def cache(self, group: int, hashes: Iterable[bytes], pages: Iterable[int]) -> None:
        """Cache held pages that nobody will write to again. Each replaces an unheld copy."""
        cached, changed = self.cached[group], set()
        for prefix_hash, page in zip(hashes, pages, strict=True):
            if page != NO_PAGE and (older := cached.get(prefix_hash, NO_PAGE)) in self._evictable:
                self._evict(older)
            if page != NO_PAGE and prefix_hash not in cached:
                cached[prefix_hash], self._key_of[page] = page, (group, prefix_hash)
                changed.add(prefix_hash)
        if group == 0:
            self._changed ^= changed

    def clear_cache(self) -> None:
        """Forget every cached prefix. A page that is held stays with those that hold it."""
        self._uncached.free(list(self._evictable))
        self._changed ^= self.cached[0].keys()
        self._evictable.clear()
        self._key_of.clear()
        self.cached = [{} for _ in self.cached]

    def take_cache_events(self) -> dict[bytes, bool]:
        """Return the prefixes that the first group has cached (True) or evicted (False) lately."""
        changed, self._changed = self._changed, set()
        return {prefix_hash: prefix_hash in self.cached[0] for prefix_hash in changed}

    def _evict(self, page: int) -> None:
        group, prefix_hash = self._key_of.pop(page)
        del self._evictable[page], self.cached[group][prefix_hash]
        if group == 0:
            self._changed ^= {prefix_hash}
        self._uncached.free([page])
