"""Allocates and frees the pages, slots and host copies of sequences."""

import math
from bisect import bisect_left
from collections import abc
from dataclasses import dataclass, field

from stage.api import HASH_BYTES, PAGE_TOKENS, max_cached_pages, prefix_hashes
from stage.cache.eviction import ReuseHistory
from stage.cache.id_allocator import IdAllocator
from stage.cache.layout import pages_for
from stage.cache.page_pool import PageName, PagePool
from stage.cache.page_tables import NO_PAGE, Cell, PageTables
from stage.scheduler.profile import EngineProfile
from stage.scheduler.resources.adapter_slots import AdapterSlots
from stage.scheduler.resources.states import States
from stage.scheduler.sequence import HeldStates, Sequence, Wait
from stage.scheduler.sources.copier import Copier, HostCopy
from stage.settings import StageSettings


@dataclass(frozen=True)
class Allocation:
    """The pages that a sequence would be given now. Each list has an item for each group."""

    hit: int  # the leading pages that the prefix cache saves it from computing
    start: int  # the oldest token that would still go through the model
    entries: list[abc.Sequence[int]]  # of its page tables, that are given a page
    names: list[abc.Sequence[bytes]]  # of the leading entries, which a cache may fill
    cached: list[dict[int, int]]  # the pages that the prefix cache has for some of those
    position: int  # of the recurrent state that it gets, if the model has one
    adapter: int = 0  # which needs a slot too
    loads: dict[str, list[Cell]] = field(default_factory=dict)  # that the hit needs, by source
    local_hit: int = 0  # as it would be without those

    @property
    def cached_pages(self) -> list[int]:
        return [page for found in self.cached for page in found.values()]

    @property
    def num_blank(self) -> int:
        return sum(map(len, self.entries)) - sum(map(len, self.cached))

    @property
    def cells_to_load(self) -> list[Cell]:
        """The cells within the hit for which the pool has no page, group by group."""
        return [
            (at, group)
            for group, own in enumerate(self.entries)
            for at in own[: bisect_left(own, len(self.names[group]))]
            if at not in self.cached[group]
        ]

    def targets(self, tables: PageTables, cells: abc.Iterable[Cell]) -> list[int | None]:
        """Return the page to which each cell's KV must be brought, or None if it needs none."""
        entries, cached, pages = self.entries, self.cached, tables.by_group
        return [
            pages[group][at] if at in entries[group] and at not in cached[group] else None
            for at, group in cells
        ]


class KVCacheManager:
    def __init__(self, settings: StageSettings, profile: EngineProfile, copier: Copier) -> None:
        self.groups, self.history = profile.groups, ReuseHistory()
        self.pool = PagePool(profile.pages, len(self.groups), self.history)
        self.slots = IdAllocator(settings.max_num_seqs)
        self.adapters = AdapterSlots(settings.max_loras)
        self.swapped: dict[Sequence, dict[Cell, int]] = {}  # with their pages in host memory
        self.epoch = 0  # the prefix cache serves only requests of this epoch
        self.version = 0  # counts the events after which a blocked request might fit
        # This is told of the pages that a sequence has computed, as they are cached.
        self.on_cached: abc.Callable[[Sequence, dict[PageName, int]], None] = lambda *_: None
        self._settings, self._loops, self._copier = settings, profile.limits.loops, copier
        # In host memory, the pages of preempted sequences follow those of the cache.
        self._swap_space = IdAllocator(settings.swap_pages(profile.pages), profile.host_pages)
        self._watermark = math.ceil(settings.watermark * profile.pages)
        kind = self.groups.state
        self.states = States(kind, self.pool, settings, self._watermark) if kind else None

    def usable_hashes(self, sequence: Sequence) -> list[bytes]:
        """Return the hashes of the pages that a sequence may take from any cache."""
        if sequence.request.params.prompt_logprobs is not None and not sequence.depths:
            return []  # KV holds no logits
        return self._hashes(sequence)[: max_cached_pages(len(sequence.tokens))]

    def plan(self, sequence: Sequence, hit: int | None = None) -> Allocation:
        """Choose the pages with which a sequence goes on after its cache hit, or after this one."""
        hashes = self.usable_hashes(sequence)
        hit = self.groups.longest_hit(hashes, self.pool.cached) if hit is None else hit
        position = max(sequence.num_computed, hit * PAGE_TOKENS)
        return self._plan(sequence, hashes, hit, min(position, len(sequence.tokens) - 1), position)

    def plan_import(self, sequence: Sequence) -> Allocation:
        """Choose the pages of an import, which uses any that are cached, even after a gap."""
        start = sequence.prompt_len - 1
        return self._plan(sequence, self.usable_hashes(sequence), 0, start, sequence.prompt_len)

    def on_arrival(self, sequence: Sequence) -> None:
        """Note how long a conversation was away, and have its pages kept while it waits."""
        hashes = self._hashes(sequence)
        sequence.reuse_interval = self.history.interval(hashes)
        if self.states:
            self.states.on_arrival(hashes)
        for kind, has in zip(self.groups.kinds, self.pool.cached, strict=True):
            self.pool.expect([has[name] for name in kind.find(hashes, has)], 0)

    def on_finish(self, sequence: Sequence) -> dict[PageName, int]:
        """Note when a sequence's conversation may be back, and return the snapshots to keep."""
        hashes, pages, snapshots = self._hashes(sequence), sequence.page_tables.pages, {}
        if pages and (hashes := hashes[: sequence.num_cached_pages]):
            self.pool.expect(pages, sequence.reuse_interval)
            if self.states:
                self.cache_last_state(sequence)
                snapshots = self.states.review(sequence, hashes)
                self.pool.expect(snapshots.values(), sequence.reuse_interval)
            self.history.record(hashes, len(pages))
            if not sequence.is_spare:
                self.pool.spare.difference_update(pages)
        return snapshots

    def cache_last_state(self, sequence: Sequence) -> None:
        """Keep a snapshot from which a reply that stops here can be continued."""
        if self.states:
            self.states.cache_last_border(
                sequence, self._hashes(sequence)[: sequence.num_cached_pages]
            )

    def state_pages(self, sequence: Sequence, position: int) -> list[int]:
        """Return the pages of a sequence's recurrent state after so many tokens, if it has one."""
        return self.states.pages(sequence, position) if self.states else []

    def named_pages(self, sequence: Sequence, first: int, stop: int) -> dict[PageName, int]:
        """Return the pages of these entries that have a name, in the order of their tokens."""
        tables = list(enumerate(sequence.page_tables.by_group[: len(self.groups.paged)]))
        return {
            (group, prefix_hash): table[at]
            for at, prefix_hash in enumerate(self._hashes(sequence)[first:stop], first)
            for group, table in tables
            if at < len(table) and table[at] != NO_PAGE
        }

    def has_slots(self, allocation: Allocation, leaving: abc.Sequence[Sequence] = ()) -> bool:
        """Return whether it and its adapter can have slots, once these sequences have left."""
        adapters = [each.adapter for each in leaving]
        has_slot = self.slots.num_free > 0 or bool(leaving)
        return has_slot and self.adapters.has_room(allocation.adapter, adapters)

    def fits(self, allocation: Allocation, dropped: abc.Iterable[int] = ()) -> bool:
        """Return whether there is room to admit it, once the references `dropped` are gone."""
        freed = self.pool.freed_by(dropped) if dropped else set()
        # The watermark is room for others to grow, so a request that is alone may take it.
        kept = self._watermark if self.pool.num_used > len(freed) else 0
        return self._pages_left(allocation, freed) >= kept

    def allocate(self, sequence: Sequence, allocation: Allocation) -> None:
        """Give a sequence its pages and a slot, and restore its host copy if it has one."""
        self._fill_tables(sequence, allocation)
        sequence.take_slot(self.slots.allocate(1)[0], self.adapters.take(sequence.adapter))
        if saved := self.swapped.get(sequence):
            targets = allocation.targets(sequence.page_tables, saved)
            pairs = zip(targets, saved.values(), strict=True)
            wanted = {page: host_page for page, host_page in pairs if page is not None}
            copy = HostCopy(is_load=True, pages=list(wanted), host_pages=list(wanted.values()))
            self._copier.swap(copy, sequence.view, row=min(saved.values()))
            self.drop_host_copy(sequence)

    def skip_cached(self, sequence: Sequence, pages: int) -> None:
        sequence.num_cached_pages = pages
        sequence.skip_cached(pages * PAGE_TOKENS)

    def adopt_cached_pages(self, sequence: Sequence) -> None:
        """Give a sequence the prefix pages that others have cached since it was admitted."""
        hashes, entry = self._hashes(sequence), sequence.num_computed // PAGE_TOKENS
        if sequence.num_tickets or entry >= len(hashes) or hashes[entry] not in self.pool.cached[0]:
            return  # with a batch in flight, the pages to be replaced may be in use
        # It has been chosen for a chunk, so at least one token must be left for that.
        hashes = self.usable_hashes(sequence)[: max_cached_pages(sequence.prefill_len)]
        allocation = self.plan(sequence, self.groups.longest_hit(hashes, self.pool.cached))
        if allocation.start > sequence.num_computed and (
            self._pages_left(allocation, self.pool.freed_by(sequence.page_tables.pages)) >= 0
        ):
            self._free_pages(sequence)
            self._fill_tables(sequence, allocation)
        if self.states:
            shared = self.groups.paged.longest_hit(hashes, self.pool.cached)
            self.states.want_fork(sequence, shared * PAGE_TOKENS)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Extend the page tables to hold `tokens` tokens, and return whether that was possible."""
        if sequence.is_short and tokens > sequence.short_context:
            return False  # it has to be preempted, and to replay with LongRoPE's long factors
        if tokens <= sequence.page_tables.capacity:
            return True
        return self._extend(sequence, [pages_for(tokens)] * len(self.groups.paged))

    def on_written(self, sequence: Sequence, written: int) -> None:
        """Cache the full pages of the first `written` tokens, and free any left behind."""
        oldest = min(written, len(sequence.tokens) - 1)
        # An export's last page is final. Anywhere else, the first coda may still write to it.
        full_pages = (written if sequence.is_export else oldest) // PAGE_TOKENS
        if full_pages > sequence.num_cached_pages:
            self._cache_pages(sequence, full_pages)
        if oldest // PAGE_TOKENS > sequence.oldest_needed // PAGE_TOKENS:
            self._move_on(sequence, oldest)
        if self.states and (sequence.states.wanted or sequence.states.cached):
            hashes = self._hashes(sequence)[: sequence.num_cached_pages]
            if named := self.states.cache_wanted(sequence, written, hashes):
                self.on_cached(sequence, named)
                self.version += 1
            self.states.release_snapshots(sequence, written)

    def reset_prefix_cache(self, epoch: int) -> None:
        """Empty the cache. The epoch always rises, since a router may know only an older one."""
        self.pool.clear_cache()
        self.epoch, self.version = max(self.epoch + 1, epoch), self.version + 1

    def swap_out(self, sequence: Sequence) -> bool:
        """Copy the KV that is still of use to the host, and return whether there was room."""
        written = pages_for(min(sequence.num_computed + 1, len(sequence.tokens)))
        cells, group = sequence.page_tables.cells(range(written)), len(self.groups.paged)
        state = self.state_pages(sequence, sequence.num_computed)
        cells |= {(at, group): page for at, page in enumerate(state)}
        if fits := len(cells) <= self._swap_space.num_free:
            host_pages = self._swap_space.allocate(len(cells))
            copy = HostCopy(is_load=False, pages=list(cells.values()), host_pages=host_pages)
            self._copier.swap(copy, sequence.view, row=min(host_pages))
            self.swapped[sequence] = dict(zip(cells, host_pages, strict=True))
        return fits

    def drop_host_copy(self, sequence: Sequence) -> None:
        self._swap_space.free(self.swapped.pop(sequence, {}).values())

    def free(self, sequence: Sequence) -> None:
        """Free the pages and the slot of a sequence that has no batch in flight."""
        self._free_pages(sequence)
        if sequence.slot is not None:
            self.slots.free([sequence.slot])
            self.adapters.release(sequence.adapter)
            sequence.slot = None

    def release(self, pages: list[int]) -> None:
        self.pool.free(pages)
        self.version += 1

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        """Return the hashes of the pages that a sequence may share, those of its outputs too."""
        request, hashes = sequence.request, sequence.page_hashes
        if request.namespace.epoch != self.epoch or not self._settings.enable_prefix_caching:
            hashes.clear()
        elif len(hashes) < (pages := sequence.full_depth_len(self._loops) // PAGE_TOKENS):
            if not hashes and sequence.is_short == request.namespace.is_short:
                given = request.page_hashes[: pages * HASH_BYTES]
                hashes += (given[at : at + HASH_BYTES] for at in range(0, len(given), HASH_BYTES))
            at, parent = (
                len(hashes) * PAGE_TOKENS,
                hashes[-1] if hashes else sequence.namespace.root,
            )
            tokens = sequence.tokens[at : pages * PAGE_TOKENS]
            hashes += prefix_hashes(tokens, parent, request.media, at)
        return hashes

    def _plan(
        self, sequence: Sequence, hashes: list[bytes], hit: int, start: int, position: int
    ) -> Allocation:
        entries, reusable = self._entries(sequence, start), min(len(hashes), start // PAGE_TOKENS)
        names = [kind.names(hashes, reusable) for kind in self.groups.paged.kinds]
        if state := self.groups.state:  # a snapshot is only read, so it takes a second block
            names.append(
                state.names(hashes, hit if hit * PAGE_TOKENS > sequence.num_computed else 0)
            )
            entries.append(range(len(names[-1]) + state.pages))
        cached = [
            {at: has[named[at]] for at in own[: bisect_left(own, len(named))] if named[at] in has}
            for own, named, has in zip(entries, names, self.pool.cached, strict=True)
        ]
        return Allocation(hit, start, entries, names, cached, position, sequence.adapter)

    def _entries(self, sequence: Sequence, start: int) -> list[abc.Sequence[int]]:
        """Return the entries that a sequence holds in each paged group, to go on from `start`."""
        stop, chunk = len(sequence.tokens), self._settings.token_budget
        if self._settings.page_growth == "reserved":  # then it never needs another page
            stop = chunk = max(sequence.max_kv_len, start + 1)
        return [kind.entries_to_hold(start, stop, chunk) for kind in self.groups.paged.kinds]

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
        sequence.num_cached_pages, sequence.oldest_needed = 0, allocation.start
        if self.states:
            self.states.begin(sequence, allocation.position, is_snapshot=bool(allocation.names[-1]))
        if not allocation.loads:
            self.skip_cached(sequence, allocation.hit)

    def _extend(self, sequence: Sequence, lengths: list[int]) -> bool:
        """Make each table at least so long, if there are pages enough for all."""
        tables = sequence.page_tables
        added = [range(len(own), stop) for own, stop in zip(tables.by_group, lengths, strict=False)]
        if fits := sum(map(len, added)) <= self.pool.num_free:
            for group, entries in enumerate(added):
                pages = self.pool.allocate(len(entries))
                tables.write(group, dict(zip(entries, pages, strict=True)))
        return fits

    def _cache_pages(self, sequence: Sequence, stop: int) -> None:
        first, stop = sequence.num_cached_pages, min(stop, len(self._hashes(sequence)))
        if stop > first:
            named, sequence.num_cached_pages = self.named_pages(sequence, first, stop), stop
            self.pool.cache(named, sequence.is_spare)
            if sequence.blocked_on is not Wait.READS:
                self.on_cached(sequence, named)
            if first * PAGE_TOKENS < sequence.prompt_len:  # or streams would force many scans
                self.version += 1

    def _move_on(self, sequence: Sequence, oldest: int) -> None:
        """Trade the pages that are left behind for the next ones, before others can take them."""
        tables, left = sequence.page_tables, list[int]()
        for group, kind in enumerate(self.groups.paged.kinds):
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
        sequence.states = HeldStates()
