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

    def num_unheld(self, pages: Iterable[int]) -> int:
        return sum(page not in self._ref_counts for page in pages)

    def freed_by(self, pages: Iterable[int]) -> set[int]:
        """Return the pages that would become free if these references were dropped."""
        return {page for page, times in Counter(pages).items() if self._ref_counts[page] == times}

    def hold(self, pages: Collection[int]) -> None:
        """Add a reference to pages that are cached or held already."""
        for page in pages:
            self._evictable.pop(page, None)
        self._ref_counts.update(pages)

    def allocate(self, count: int) -> list[int]:
        while self._uncached.num_free < count:
            self._evict(next(iter(self._evictable)))
        pages = self._uncached.allocate(count)
        self._ref_counts.update(pages)
        return pages

    def free(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations
            if count := self._ref_counts.pop(page) - 1:
                self._ref_counts[page] = count
            elif page in self._key_of:
                self._evictable[page] = None
            else:
                self._uncached.free([page])

    def cache(self, group: int, prefix_hash: bytes, page: int) -> None:
        """Cache a held page that nobody will write to again. It replaces an unheld copy."""
        if (older := self.cached[group].get(prefix_hash, NO_PAGE)) in self._evictable:
            self._evict(older)
        if prefix_hash not in self.cached[group]:
            self.cached[group][prefix_hash], self._key_of[page] = page, (group, prefix_hash)
            self._note_change(group, prefix_hash)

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
        self._note_change(group, prefix_hash)
        self._uncached.free([page])

    def _note_change(self, group: int, prefix_hash: bytes) -> None:
        if group == 0:
            self._changed ^= {prefix_hash}
