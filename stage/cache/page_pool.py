"""Which pages are free, which are held, and which the prefix cache keeps."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from stage.cache.id_allocator import IdAllocator


class PagePool:
    """A cached page that nobody holds counts as free, and the least recently used goes first."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._blank = IdAllocator(total)
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changed: set[bytes] = set()  # since the last `take_cache_events`

    @property
    def num_free(self) -> int:
        return self._blank.num_free + len(self._idle)

    @property
    def num_used(self) -> int:
        return len(self._holders)

    def find_cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for prefix in hashes:
            if (page := self._page_of.get(prefix)) is None:
                break
            pages.append(page)
        return pages

    def num_needed(self, hits: Sequence[int], count: int) -> int:
        """By how much `allocate` would lower `num_free`."""
        return count - sum(page in self._holders for page in hits)

    def freed_by(self, pages: Iterable[int]) -> int:
        """By how much `free` would raise `num_free`."""
        return sum(self._holders[page] == times for page, times in Counter(pages).items())

    def allocate(self, count: int, hits: Sequence[int] = ()) -> list[int]:
        """`count` pages: the cached `hits`, which others may hold too, and then blank ones."""
        for page in hits:
            self._idle.pop(page, None)
        while self._blank.num_free < count - len(hits):
            evicted, _ = self._idle.popitem(last=False)
            prefix = self._hash_of.pop(evicted)
            del self._page_of[prefix]
            self._changed ^= {prefix}
            self._blank.free([evicted])
        pages = [*hits, *self._blank.allocate(count - len(hits))]
        self._holders.update(pages)
        return pages

    def cache(self, prefix: bytes, page: int) -> None:
        """Cache a held page that nobody will write to again."""
        if prefix not in self._page_of:
            self._page_of[prefix], self._hash_of[page] = page, prefix
            self._changed ^= {prefix}

    def take_cache_events(self) -> dict[bytes, bool]:
        """The prefixes that have come (True) or gone since the last call."""
        changed, self._changed = self._changed, set()
        return {prefix: prefix in self._page_of for prefix in changed}

    def free(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations
            if holders := self._holders.pop(page) - 1:
                self._holders[page] = holders
            elif page in self._hash_of:
                self._idle[page] = None
            else:
                self._blank.free([page])
