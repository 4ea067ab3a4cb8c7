"""An engine's side of its hand-offs: the pages that each lease pins, and the calls about them."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace

from stage.api import PAGE_TOKENS
from stage.cache.page_tables import Cell
from stage.connector import Cause, Connector, Wanted
from stage.scheduler.resources.kv_cache_manager import Allocation, KVCacheManager
from stage.scheduler.sequence import Sequence


@dataclass(eq=False)
class Lease:
    """A lease has its own reference to each page that a peer or a read may touch.

    So it can outlive its sequence, and two leases can pin one page.
    """

    name: str
    importer: str | None  # the peer that reads an export; None for an import or a loan
    priority: int
    cells: list[Cell]  # of the pages that it moves, before those of any recurrent state
    sequence: Sequence | None  # that computes or awaits its pages; None once it has stopped
    pinned: list[int] = field(default_factory=list)
    ended_by: Cause | None = None  # after that, it only waits to be released
    tenant: str = ""  # of an export

    @property
    def reader(self) -> tuple[str | None, str]:
        """The peer and the tenant against whose share of the pool an export counts."""
        return self.importer, self.tenant

    @property
    def pages(self) -> list[int]:
        """The references that it and its sequence hold."""
        return self.pinned + (self.sequence.page_tables.pages if self.sequence else [])


class Leases(dict[str, Lease]):
    """The leases that the connector has not released yet, by name."""

    def __init__(self, connector: Connector, kv_cache: KVCacheManager) -> None:
        super().__init__()
        self.of: dict[Sequence, Lease] = {}
        self._connector, self._kv_cache = connector, kv_cache
        self._exports = Counter[tuple[str | None, str]]()  # only of readers that have any
        self._loans: set[str] = set()  # the leases of cached pages that a peer is loading

    def open_export(self, name: str, importer: str, sequence: Sequence) -> None:
        cells = self._kv_cache.groups.paged.cells_to_move(sequence.prompt_len)
        request = sequence.request
        lease = Lease(name, importer, request.priority, cells, sequence, tenant=request.tenant)
        self._exports[lease.reader] += 1
        self[name] = self.of[sequence] = lease

    def open_import(self, sequence: Sequence, goes_first: bool) -> None:
        """With `goes_first`, the source takes the prompt ahead of the others of its priority."""
        groups = self._kv_cache.groups
        cells, states = groups.paged.cells_to_move(sequence.prompt_len), groups.state_pages
        request = replace(sequence.request, is_resumed=goes_first or sequence.request.is_resumed)
        name = self._connector.open(request, len(cells) + states, states)
        self[name] = self.of[sequence] = Lease(name, None, request.priority, cells, sequence)

    def lend(self, wanted: Wanted) -> None:
        """Pin the cached pages that a peer wants, or refuse at once, so that pools never wait."""
        name, pool = wanted.lease, self._kv_cache.pool
        pages = list(map(pool.find, wanted.names))
        self[name] = lease = Lease(name, None, wanted.priority, [], None)
        if pages.count(None) == len(pages) or len(self._loans) == pool.total:
            self.cancel(lease, "it cannot lend any of those pages", Cause.PROMPT)
            return
        self._loans.add(name)
        self._pin(lease, [page for page in pages if page is not None])
        self._connector.lend(name, pages)

    def receive(self, sequence: Sequence, allocation: Allocation) -> None:
        """Have the pages of an import read, but for those that came from the prefix cache."""
        lease, tables, tokens = self.of[sequence], sequence.page_tables, sequence.prompt_len
        targets = allocation.targets(tables, lease.cells)
        moved = {at for (at, _), page in zip(lease.cells, targets, strict=True) if page is not None}
        in_last_page = (tokens - 1) % PAGE_TOKENS + 1
        sequence.transferred_tokens = (len(moved) - 1) * PAGE_TOKENS + in_last_page
        targets += self._kv_cache.state_pages(sequence, tokens)
        self._pin(lease, [page for page in targets if page is not None])
        self._connector.receive(lease.name, targets, tables.state_row(tokens))

    def offer(self, sequence: Sequence, written: int) -> None:
        """Offer the pages that the first `written` tokens of an export fill, or commit them all."""
        lease, tables = self.of[sequence], sequence.page_tables
        is_whole = written == sequence.prompt_len
        ready = None if is_whole else bisect_left(lease.cells, (written // PAGE_TOKENS,))
        new = [tables.by_group[group][at] for at, group in lease.cells[len(lease.pinned) : ready]]
        self._pin(lease, new)
        if is_whole:
            self._pin(lease, self._kv_cache.state_pages(sequence, written))
            row = tables.state_row(written)
            self._connector.commit(lease.name, lease.pinned, row, sequence.prefill_stats)
            self._detach(lease)
        elif new:
            self._connector.offer(lease.name, lease.pinned)

    def cancel(self, lease: Lease, reason: str, cause: Cause) -> None:
        lease.ended_by = cause
        self._detach(lease)
        self._connector.cancel(lease.name, reason, cause)

    def release(self, name: str) -> None:
        self._detach(lease := self.pop(name))
        self._kv_cache.release(lease.pinned)
        self._loans.discard(name)
        if lease.importer:
            self._exports -= Counter([lease.reader])

    def is_within_share(self, export: Lease, allocation: Allocation) -> bool:
        """Return whether an export's reader may hold these pages beside those that it has.

        A peer that is slow to read, or a tenant that it keeps waiting, must not fill the pool. So
        each reader has an equal share, and one more is kept for a newcomer. Its exports of lower
        priority do not count, and one always fits.
        """
        pool = self._kv_cache.pool
        room = pool.total // (len(self._exports) + 1) - allocation.num_blank
        if pool.num_used + len(allocation.cached_pages) <= room:
            return True
        held = {
            page
            for lease in self.values()
            if lease.reader == export.reader and lease.priority <= export.priority
            for page in lease.pages
        }
        return not held or len(held.union(allocation.cached_pages)) <= room

    def _pin(self, lease: Lease, pages: list[int]) -> None:
        self._kv_cache.pool.hold(pages)
        lease.pinned += pages

    def _detach(self, lease: Lease) -> None:
        if lease.sequence:
            del self.of[lease.sequence]
            lease.sequence = None
