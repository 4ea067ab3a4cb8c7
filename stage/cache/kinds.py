"""The kinds of cache that a layer can keep. All that depends on the kind is decided here.

An *entry* is an index into a page table. Entry n is first used by token 16 n. Once a later
token no longer uses it, no token after that one does. Those are the *paged* kinds, and only
`Recurrent` has entries that stand for no tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from stage.api import PAGE_TOKENS, snapshot_name
from stage.cache.layout import pages_for

_FOUND_SNAPSHOTS = 4


class CacheKind(ABC):
    @abstractmethod
    def entries_used(self, start: int, stop: int) -> Sequence[int]:
        """Return the entries that the tokens `start` to `stop` read or write, in rising order."""

    @abstractmethod
    def entries_left_behind(self, before: int, now: int) -> Sequence[int]:
        """Return the entries that the tokens from `before` on used, and none from `now` on does."""

    def longest_hit(self, hashes: Sequence[bytes], cached: Container[bytes], most: int) -> int:
        """Return the longest prefix, of at most `most` pages, from which computing can go on."""
        while True:
            used = self.entries_used(most * PAGE_TOKENS, most * PAGE_TOKENS + 1)
            lacking = next((at for at in used if at >= most or hashes[at] not in cached), most)
            if lacking >= most:
                return most
            most = lacking  # since every length in between would use that entry too

    def names(self, hashes: Sequence[bytes], pages: int) -> Sequence[bytes]:
        """Return the names of the leading entries, which a cache may fill after so many pages."""
        return hashes[:pages]

    def find(self, hashes: Sequence[bytes], cached: Container[bytes]) -> list[bytes]:
        """Return the names of the pages in a cache that a hit on this chain may use."""
        return list(filter(cached.__contains__, hashes))

    def entries_to_move(self, prompt_len: int) -> Sequence[int]:
        """Return the entries that a hand-off moves. The importer runs the last token's coda."""
        return self.entries_used(prompt_len - 1, prompt_len)

    def entries_to_hold(self, start: int, stop: int, chunk: int) -> Sequence[int]:
        """Return the entries with which to start on the tokens `start` to `stop`.

        They are as many as any chunk needs, and one more since chunks need not end with a page.
        So a sequence can go on by trading the pages that it leaves behind for new ones.
        """
        first = self.entries_used(start, min(stop, start + chunk))
        last = self.entries_used(max(start, stop - chunk), stop)
        return self.entries_used(start, stop)[: max(len(first), len(last)) + 1]


@dataclass(frozen=True)
class Full(CacheKind):
    """A token attends to all that came before it."""

    def entries_used(self, start: int, stop: int) -> range:
        return range(pages_for(stop))

    def entries_left_behind(self, before: int, now: int) -> range:
        return range(0)


@dataclass(frozen=True)
class Window(CacheKind):
    """A token attends to the last `size` tokens, its own included."""

    size: int

    def entries_used(self, start: int, stop: int) -> range:
        return range(self._first_entry(start), pages_for(stop))

    def entries_left_behind(self, before: int, now: int) -> range:
        return range(self._first_entry(before), self._first_entry(now))

    def _first_entry(self, position: int) -> int:
        return max(0, position + 1 - self.size) // PAGE_TOKENS


@dataclass(frozen=True)
class Recurrent(CacheKind):
    """One state of so many pages sums up all tokens. Only a *snapshot* of it makes a hit.

    Its table has a run of entries, a *block*, for each state that a sequence holds.
    """

    pages: int

    def entries_used(self, start: int, stop: int) -> range:
        return range(self.pages)

    def entries_left_behind(self, before: int, now: int) -> range:
        return range(0)

    def longest_hit(self, hashes: Sequence[bytes], cached: Container[bytes], most: int) -> int:
        for pages in _snapshots(hashes, cached, most):
            if all(name in cached for name in self.names(hashes, pages)):
                return pages
        return 0

    def names(self, hashes: Sequence[bytes], pages: int) -> Sequence[bytes]:
        later = range(self.pages if pages else 0)
        return [snapshot_name(hashes[pages - 1], count) for count in reversed(later)]

    def find(self, hashes: Sequence[bytes], cached: Container[bytes]) -> list[bytes]:
        """Look only at the last few snapshots, since a long conversation may have hundreds."""
        latest = islice(_snapshots(hashes, cached, len(hashes)), _FOUND_SNAPSHOTS)
        return [name for pages in latest for name in self.names(hashes, pages) if name in cached]


def _snapshots(hashes: Sequence[bytes], cached: Container[bytes], most: int) -> Iterator[int]:
    """Yield the prefixes, longest first and in pages, whose snapshots have their last page."""
    return (pages for pages in range(most, 0, -1) if snapshot_name(hashes[pages - 1]) in cached)
