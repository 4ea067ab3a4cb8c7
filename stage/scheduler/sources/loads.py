"""Plans and follows the loads that lengthen a sequence's cache hit.

A sequence is admitted as if all that its sources claim will arrive. If some of it does not, the
sequence gives its pages back and is planned again, so a failed or slow load is only a miss.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

from stage.api import PAGE_TOKENS
from stage.cache.page_pool import PageName
from stage.cache.page_tables import Cell
from stage.scheduler.batching.cost_model import CostModel
from stage.scheduler.resources.kv_cache_manager import Allocation, KVCacheManager
from stage.scheduler.sequence import Sequence
from stage.scheduler.sources.base import LoadId, PageSource
from stage.scheduler.sources.tiers import DiskTier, Lookup

_MIN_PATIENCE_S = 2  # for a load, unless computing all that is being loaded would take longer
_ALWAYS_PATIENCE_S = 10  # with `always_load`


@dataclass(eq=False)
class Load:
    source: PageSource
    sequence: Sequence | None  # that waits for it; None once that has stopped waiting
    cells: list[Cell]
    names: list[PageName]
    pinned: list[int]
    epoch: int


@dataclass(eq=False)
class _Waiter:
    """A sequence's wait for a lookup, or for one load from each of its sources."""

    began: float
    deadline: float
    start: int = 0  # where it goes on if all arrives
    compute_s: float = 0  # that the loads save
    load_ids: set[LoadId] = field(default_factory=set)
    is_whole: bool = True  # whether all has arrived so far
    lookup: Lookup | None = None

    @property
    def is_over(self) -> bool:
        return self.lookup.search.done() if self.lookup else not self.load_ids


class LoadResult(NamedTuple):
    sequence: Sequence
    start: int | None  # the token from which it can go on, or None if it has to be planned anew


class Loads(dict[LoadId, Load]):
    """The loads that may still write to their pages."""

    def __init__(
        self,
        sources: list[PageSource],
        kv_cache: KVCacheManager,
        cost_model: CostModel,
        clock: Callable[[], float],
        always_load: bool,
    ) -> None:
        """`sources` are in the order in which they are preferred."""
        super().__init__()
        self.waiting: dict[Sequence, _Waiter] = {}
        self._sources = {source.name: source for source in sources}
        self._disk = next((each for each in sources if isinstance(each, DiskTier)), None)
        self._kv_cache, self._cost_model = kv_cache, cost_model
        self._clock, self._always_load = clock, always_load
        self._min_patience_s = _ALWAYS_PATIENCE_S if always_load else _MIN_PATIENCE_S

    def look_up(self, sequence: Sequence) -> bool:
        """Ask the disk about a new sequence's pages, and return whether that must be waited for."""
        if not self._disk or self._disk.is_avoided:
            return False
        hashes, cached = self._kv_cache.usable_hashes(sequence), self._kv_cache.pool.cached
        if self._kv_cache.groups.longest_hit(hashes, cached) == len(hashes):
            return False
        now, lookup = self._clock(), self._disk.look_up(hashes, cached)
        self.waiting[sequence] = _Waiter(now, now + self._min_patience_s, lookup=lookup)
        return True

    def lengthen(self, sequence: Sequence, local: Allocation) -> Allocation:
        """Lengthen a sequence's hit by the pages that are sooner loaded than computed."""
        best, most_saved_s, now = local, 0.0, self._clock()
        for longer in self._longer_hits(sequence, local):
            loads = longer.loads.items()
            load_s = max(self._sources[name].cost.predict(len(cells), now) for name, cells in loads)
            saved_s = self._compute_s(sequence, local.start, longer.start) - load_s
            if self._always_load or saved_s > most_saved_s:
                best, most_saved_s = longer, saved_s
        return best

    def overlaps(self, allocation: Allocation) -> bool:
        """Return whether these loads begin with a page that is on its way for another sequence."""
        firsts = (cells[0] for cells in allocation.loads.values())
        names = [(group, allocation.names[group][at]) for at, group in firsts]
        return any(name in load.names for load in self.values() if load.sequence for name in names)

    def start(self, sequence: Sequence, allocation: Allocation) -> None:
        """Start the loads of a sequence that has just been given these pages."""
        now, kv_cache = self._clock(), self._kv_cache
        compute_s = self._compute_s(sequence, allocation.local_hit * PAGE_TOKENS, allocation.start)
        waiter = _Waiter(now, now + self._min_patience_s, allocation.start, compute_s)
        self.waiting[sequence] = waiter
        # Loads share a link, and their sequences would share the device too.
        all_compute_s = sum(each.compute_s for each in self.waiting.values())
        for each in self.waiting.values():
            if not each.lookup:
                each.deadline = max(each.deadline, each.began + all_compute_s)
        for name, cells in allocation.loads.items():
            names = [(group, allocation.names[group][at]) for at, group in cells]
            kv_cache.pool.hold(pages := [sequence.page_tables[cell] for cell in cells])
            source = self._sources[name]
            waiter.load_ids.add(load_id := source.load(sequence, names, pages))
            self[load_id] = Load(source, sequence, cells, names, pages, kv_cache.epoch)

    def end(self, load_id: LoadId, done: list[bool], seconds: float = 0) -> None:
        """Cache the pages that have arrived, and let go of all."""
        load, kv_cache = self[load_id], self._kv_cache
        arrived = dict(compress(zip(load.names, load.pinned, strict=True), done))
        if arrived and load.sequence:
            load.source.cost.observe(len(arrived), seconds, self._clock())
            cells, paged = compress(load.cells, done), len(kv_cache.groups.paged)
            load.sequence.loaded |= {at: load.source.name for at, group in cells if group < paged}
        if load.epoch == kv_cache.epoch:
            kv_cache.pool.cache(arrived, is_spare=bool(load.sequence and load.sequence.is_spare))
        self.detach(load_id, is_whole=len(arrived) == len(load.pinned))
        kv_cache.release(self.pop(load_id).pinned)

    def detach(self, load_id: LoadId, is_whole: bool = False) -> None:
        """Have a load's sequence stop waiting for it."""
        load = self[load_id]
        if sequence := load.sequence:
            load.sequence, waiter = None, self.waiting[sequence]
            waiter.load_ids.remove(load_id)
            if not is_whole:
                waiter.is_whole = False
                sequence.spent_sources.add(load.source.name)

    def cancel(self, sequence: Sequence) -> None:
        """End a sequence's wait, if it has one. Its loads keep their pages until they end."""
        if waiter := self.waiting.get(sequence):
            for load_id in sorted(waiter.load_ids, key=str):
                self.detach(load_id)
                self[load_id].source.cancel(load_id)
            del self.waiting[sequence]

    def take_results(self) -> Iterator[LoadResult]:
        """Yield the sequences that have nothing more to wait for, or have waited long enough."""
        now = self._clock()
        for sequence, waiter in list(self.waiting.items()):
            if not waiter.is_over:
                if now < waiter.deadline:
                    continue
                self._blame(waiter, now)
            elif waiter.lookup and self._disk:
                self._disk.learn(waiter.lookup)
            if not waiter.lookup:
                sequence.load_times = (ended := time.time()) - (now - waiter.began), ended
            self.cancel(sequence)
            has_loaded = waiter.is_whole and not waiter.lookup
            yield LoadResult(sequence, waiter.start if has_loaded else None)

    def _blame(self, late: _Waiter, now: float) -> None:
        loads = [self[load_id] for load_id in late.load_ids]
        for load in loads:
            load.source.cost.observe(len(load.pinned), now - late.began, now)
        if self._disk and (late.lookup or any(load.source is self._disk for load in loads)):
            self._disk.avoid()

    def _longer_hits(self, sequence: Sequence, local: Allocation) -> Iterator[Allocation]:
        """Yield the hit that the first source makes possible, then the first two, and so on."""
        kv_cache, spent = self._kv_cache, sequence.spent_sources
        sources = (source for name, source in self._sources.items() if name not in spent)
        claims = {source.name: has for source in sources if (has := source.claims(sequence))}
        if not claims or sequence in kv_cache.swapped:
            return
        hashes, hit, groups = kv_cache.usable_hashes(sequence), local.hit, kv_cache.groups
        pairs = zip(groups.kinds, kv_cache.pool.cached, strict=True)
        providers = [dict.fromkeys(kind.find(hashes, cached), "") for kind, cached in pairs]
        for name, has in claims.items():
            before = sum(map(len, providers))
            providers = [
                dict.fromkeys(kind.find(hashes, own), name) | known
                for kind, own, known in zip(groups.kinds, has, providers, strict=True)
            ]
            is_more = sum(map(len, providers)) > before
            if is_more and (longest := groups.longest_hit(hashes, providers)) > hit:
                allocation, hit = kv_cache.plan(sequence, longest), longest
                loads = defaultdict[str, list[Cell]](list)
                # A recurrent state comes last, as the connector demands.
                cells, last = allocation.cells_to_load, len(groups.paged)
                for at, group in sorted(cells, key=lambda cell: (cell[1] == last, cell)):
                    loads[providers[group][allocation.names[group][at]]].append((at, group))
                yield replace(allocation, loads=loads, local_hit=local.hit)

    def _compute_s(self, sequence: Sequence, start: int, stop: int) -> float:
        costs, loops = self._cost_model.costs, self._cost_model.loops
        return costs.prompt(loops, start, stop, sequence.request.media)
