"""Allocates and frees the KV pages, slots and host copies of sequences."""

import math
from bisect import bisect_left
from collections import abc
from dataclasses import dataclass
from typing import Protocol

from stage.api import PAGE_TOKENS, max_cached_pages, prefix_hashes
from stage.cache.groups import CacheGroups
from stage.cache.id_allocator import IdAllocator
from stage.cache.layout import pages_for
from stage.cache.page_pool import PagePool
from stage.cache.page_tables import NO_PAGE, Cell, PageTables
from stage.scheduler.sequence import Sequence, SequenceView
from stage.settings import StageSettings


class Swapper(Protocol):
    """A swapper copies a sequence that has nothing in flight to host memory and back."""

    def swap_out(self, sequence: SequenceView, pages: list[int]) -> object:
        """Return a host copy of these pages and of the sequence's hidden state."""

    def swap_in(self, sequence: SequenceView, snapshot: object, pages: list[int | None]) -> None:
        """Restore a host copy into these pages and the slot. A page that is None is not needed."""


@dataclass(frozen=True)
class Allocation:
    """The pages that a sequence would be given now. Each list has an item for each group."""

    hit: int  # the leading pages that the prefix cache saves it from computing
    start: int  # the oldest token that would still go through the model
    entries: list[abc.Sequence[int]]  # of its page tables, that are given a page
    cached: list[dict[int, int]]  # the pages that the prefix cache has for some of those entries

    @property
    def cached_pages(self) -> list[int]:
        return [page for found in self.cached for page in found.values()]

    @property
    def num_blank(self) -> int:
        return sum(map(len, self.entries)) - sum(map(len, self.cached))

    def targets(self, tables: PageTables, cells: list[Cell]) -> list[int | None]:
        """Return the page to which each cell's KV must be brought, or None if it needs none."""
        entries, cached, pages = self.entries, self.cached, tables.by_group
        return [
            pages[group][at] if at in entries[group] and at not in cached[group] else None
            for at, group in cells
        ]


class KVCacheManager:
    def __init__(
        self, settings: StageSettings, pages: int, groups: CacheGroups, swapper: Swapper
    ) -> None:
        self.groups, self.pool = groups, PagePool(pages, len(groups))
        self.slots = IdAllocator(settings.max_num_seqs)
        self.swapped: dict[Sequence, tuple[object, list[Cell]]] = {}  # a host copy and what it has
        self.epoch = 0  # the prefix cache serves only requests of this epoch
        self.version = 0  # counts the events after which a blocked request might fit
        self._settings = settings
        self._swapper = swapper
        self._watermark = math.ceil(settings.watermark * pages)

    def plan(self, sequence: Sequence, is_import: bool = False) -> Allocation:
        """Choose a sequence's pages. KV that is imported or swapped in needs no whole prefix."""
        hashes, pool = self._hashes(sequence)[: max_cached_pages(sequence.prompt_len)], self.pool
        if sequence.request.params.prompt_logprobs is not None and not sequence.depths:
            hashes = []  # KV holds no logits
        hit = 0 if is_import else self.groups.longest_hit(hashes, pool.cached)
        start = min(max(sequence.num_computed, hit * PAGE_TOKENS), len(sequence.tokens) - 1)
        start = sequence.prompt_len - 1 if is_import else start
        entries, reusable = self._entries(sequence, start), min(len(hashes), start // PAGE_TOKENS)
        cached = [
            {at: has[hashes[at]] for at in own[: bisect_left(own, reusable)] if hashes[at] in has}
            for own, has in zip(entries, pool.cached, strict=True)
        ]
        return Allocation(hit, start, entries, cached)

    def fits(self, allocation: Allocation, dropped: abc.Iterable[int] = ()) -> bool:
        """Return whether there is room to admit it, once the references `dropped` are gone."""
        freed = self.pool.freed_by(dropped) if dropped else set()
        # The watermark is room for others to grow, so a request that is alone may take it.
        kept = self._watermark if self.pool.num_used > len(freed) else 0
        return self._pages_left(allocation, freed) >= kept

    def allocate(self, sequence: Sequence, allocation: Allocation) -> None:
        """Give a sequence its pages and a slot, and restore its host copy if it has one."""
        self._fill_tables(sequence, allocation)
        sequence.take_slot(*self.slots.allocate(1))
        if sequence in self.swapped:
            snapshot, cells = self.swapped.pop(sequence)
            pages = allocation.targets(sequence.page_tables, cells)
            self._swapper.swap_in(sequence.view, snapshot, pages)

    def adopt_cached_pages(self, sequence: Sequence) -> None:
        """Give a sequence the prefix pages that others have cached since it was admitted."""
        hashes, entry = self._hashes(sequence), sequence.num_computed // PAGE_TOKENS
        if sequence.num_tickets or entry >= len(hashes) or hashes[entry] not in self.pool.cached[0]:
            return  # with a batch in flight, the pages to be replaced may be in use
        if (allocation := self.plan(sequence)).start <= sequence.num_computed:
            return
        if self._pages_left(allocation, self.pool.freed_by(sequence.page_tables.pages)) >= 0:
            self._free_pages(sequence)
            self._fill_tables(sequence, allocation)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Extend the page tables to hold `tokens` tokens, and return whether that was possible."""
        if sequence.is_short and tokens > sequence.short_context:
            return False  # it has to be preempted, and to replay with LongRoPE's long factors
        if tokens <= sequence.page_tables.capacity:
            return True
        return self._extend(sequence, [pages_for(tokens)] * len(self.groups))

    def on_written(self, sequence: Sequence, written: int) -> None:
        """Cache the full pages of the first `written` tokens, and free any left behind."""
        oldest = min(written, len(sequence.tokens) - 1)
        if sequence.num_cached_pages < len(sequence.page_hashes):
            # An export's last page is final. Anywhere else, the first coda may still write to it.
            self._cache_pages(sequence, written if sequence.is_export else oldest)
        if oldest // PAGE_TOKENS > sequence.oldest_needed // PAGE_TOKENS:
            self._move_on(sequence, oldest)

    def reset_prefix_cache(self, epoch: int) -> None:
        """Empty the cache. The epoch always rises, since a router may know only an older one."""
        self.pool.clear_cache()
        self.epoch, self.version = max(self.epoch + 1, epoch), self.version + 1

    def swap_out(self, sequence: Sequence) -> bool:
        """Copy the KV that is still of use to the host, and return whether there was room."""
        written = pages_for(min(sequence.num_computed + 1, len(sequence.tokens)))
        cells = sequence.page_tables.cells(range(written))
        in_host = len(cells) + sum(len(saved) for _, saved in self.swapped.values())
        if fits := in_host <= self._settings.swap_share * self.pool.total:
            snapshot = self._swapper.swap_out(sequence.view, list(cells.values()))
            self.swapped[sequence] = snapshot, list(cells)
        return fits

    def free(self, sequence: Sequence) -> None:
        """Free the pages and the slot of a sequence that has no batch in flight."""
        self._free_pages(sequence)
        if sequence.slot is not None:
            self.slots.free([sequence.slot])
            sequence.slot = None

    def release(self, pages: list[int]) -> None:
        self.pool.free(pages)
        self.version += 1

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        """Return the hashes of the pages that a sequence may share."""
        is_current = sequence.request.namespace.epoch == self.epoch
        if not (is_current and self._settings.enable_prefix_caching):
            sequence.page_hashes = []
        elif not sequence.page_hashes:
            at_full_depth = sequence.request.prompt[: sequence.exit_from]
            sequence.page_hashes = prefix_hashes(at_full_depth, sequence.namespace.root)
        return sequence.page_hashes

    def _entries(self, sequence: Sequence, start: int) -> list[abc.Sequence[int]]:
        """Return the entries that a sequence holds in each group, to go on from `start`."""
        stop, chunk = len(sequence.tokens), self._settings.token_budget
        if self._settings.page_growth == "reserved":  # then it never needs another page
            stop = chunk = max(sequence.max_kv_len, start + 1)
        return [kind.entries_to_hold(start, stop, chunk) for kind in self.groups.kinds]

    def _pages_left(self, allocation: Allocation, freed: set[int]) -> int:
        """Return how many pages stay free if `freed` become so, and the allocation is made."""
        cached = allocation.cached_pages
        needed = allocation.num_blank + self.pool.num_evictable(cached)
        return self.pool.num_free + len(freed.difference(cached)) - needed

    def _fill_tables(self, sequence: Sequence, allocation: Allocation) -> None:
        self.pool.hold(allocation.cached_pages)
        blank = iter(self.pool.allocate(allocation.num_blank))
        for group, cached in enumerate(allocation.cached):
            entries = allocation.entries[group]
            pages = {entry: cached[entry] if entry in cached else next(blank) for entry in entries}
            sequence.page_tables.write(group, pages)
        sequence.num_cached_pages, sequence.oldest_needed = allocation.hit, allocation.start
        sequence.skip_cached(allocation.hit * PAGE_TOKENS)

    def _extend(self, sequence: Sequence, lengths: list[int]) -> bool:
        """Make each table at least so long, if there are pages enough for all."""
        tables = sequence.page_tables
        added = [range(len(own), stop) for own, stop in zip(tables.by_group, lengths, strict=True)]
        if fits := sum(map(len, added)) <= self.pool.num_free:
            for group, entries in enumerate(added):
                pages = self.pool.allocate(len(entries))
                tables.write(group, dict(zip(entries, pages, strict=True)))
        return fits

    def _cache_pages(self, sequence: Sequence, tokens: int) -> None:
        first = sequence.num_cached_pages
        if hashes := self._hashes(sequence)[first : tokens // PAGE_TOKENS]:
            sequence.num_cached_pages += len(hashes)
            for group, table in enumerate(sequence.page_tables.by_group):
                self.pool.cache(group, hashes, table[first : sequence.num_cached_pages])
            self.version += 1

    def _move_on(self, sequence: Sequence, oldest: int) -> None:
        """Trade the pages that are left behind for the next ones, before others can take them."""
        tables, left = sequence.page_tables, list[int]()
        for group, kind in enumerate(self.groups.kinds):
            if entries := kind.entries_left_behind(sequence.oldest_needed, oldest):
                left += (tables[entry, group] for entry in entries)
                tables.write(group, dict.fromkeys(entries, NO_PAGE))
        sequence.oldest_needed = oldest
        if left:
            self.pool.free(left)  # with no new version, or streams would force a scan at each step
            self._extend(sequence, [entries[-1] + 1 for entries in self._entries(sequence, oldest)])

    def _free_pages(self, sequence: Sequence) -> None:
        self.release(sequence.page_tables.pages)
        sequence.page_tables.clear()
