"""Allocates KV pages, counts their references and keeps the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from stage.cache.id_allocator import IdAllocator


class PagePool:
    """A cached page that nobody holds counts as free. The least recently used is evicted first."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._uncached = IdAllocator(total)
        self._ref_counts: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changed: set[bytes] = set()  # since `take_cache_events`; a second change cancels one

    @property
    def num_free(self) -> int:
        return self._uncached.num_free + len(self._evictable)

    @property
    def num_used(self) -> int:
        return len(self._ref_counts)

    def find_cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the pages of the longest cached prefix."""
        pages = []
        for prefix_hash in hashes:
            if (page := self._page_of.get(prefix_hash)) is None:
                break
            pages.append(page)
        return pages

    def num_needed(self, hits: Sequence[int], count: int) -> int:
        """Return how many free pages `allocate` would take."""
        return count - sum(page in self._ref_counts for page in hits)

    def num_freed_by(self, pages: Iterable[int]) -> int:
        """Return how many pages would become free if these references were dropped."""
        return sum(self._ref_counts[page] == times for page, times in Counter(pages).items())

    def allocate(self, count: int, hits: Sequence[int] = ()) -> list[int]:
        """Return `count` pages: the cached `hits`, which others may hold too, and then new ones."""
        for page in hits:
            self._evictable.pop(page, None)
        while self._uncached.num_free < count - len(hits):
            evicted, _ = self._evictable.popitem(last=False)
            prefix_hash = self._hash_of.pop(evicted)
            del self._page_of[prefix_hash]
            self._changed ^= {prefix_hash}
            self._uncached.free([evicted])
        pages = [*hits, *self._uncached.allocate(count - len(hits))]
        self._ref_counts.update(pages)
        return pages

    def cache(self, prefix_hash: bytes, page: int) -> None:
        """Cache a held page that nobody will write to again."""
        if prefix_hash not in self._page_of:
            self._page_of[prefix_hash], self._hash_of[page] = page, prefix_hash
            self._changed ^= {prefix_hash}

    def clear_cache(self) -> None:
        """Forget every cached prefix. A page that is held stays with those that hold it."""
        self._uncached.free(list(self._evictable))
        self._changed ^= self._page_of.keys()
        for index in (self._evictable, self._page_of, self._hash_of):
            index.clear()

    def cached_prefixes(self) -> list[bytes]:
        return list(self._page_of)

    def take_cache_events(self) -> dict[bytes, bool]:
        """Return the prefixes that were cached (True) or evicted (False) since the last call."""
        changed, self._changed = self._changed, set()
        return {prefix_hash: prefix_hash in self._page_of for prefix_hash in changed}

    def free(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations
            if count := self._ref_counts.pop(page) - 1:
                self._ref_counts[page] = count
            elif page in self._hash_of:
                self._evictable[page] = None
            else:
                self._uncached.free([page])
