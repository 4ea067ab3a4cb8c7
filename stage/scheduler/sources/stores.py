"""Writes cached pages through to the tiers, and gives that up when a tier is too slow."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import chain, compress, takewhile
from typing import NamedTuple

from stage.cache.page_pool import PageName
from stage.scheduler.resources.kv_cache_manager import KVCacheManager
from stage.scheduler.sequence import Sequence
from stage.scheduler.sources.copier import CopyEnded
from stage.scheduler.sources.tiers import Tier

_PATIENCE_S = 30
_PATIENCE_IN_NEED_S = 0.5  # while a request waits for pages
_MAX_BACKLOG = 32  # stores, beyond which a tier gets a sequence's pages only when that ends


class Store(NamedTuple):
    tier: Tier
    pinned: list[int]  # so that no page is reused while it is being copied
    began: float


class Stores(dict[int, Store]):
    """The stores that have not ended, by their copies' numbers and oldest first."""

    def __init__(
        self, tiers: list[Tier], kv_cache: KVCacheManager, clock: Callable[[], float]
    ) -> None:
        super().__init__()
        self._tiers, self._kv_cache, self._clock = tiers, kv_cache, clock
        self._cancelled: set[int] = set()
        self._backlogs: Counter[Tier] = Counter()
        self._of_streams: list[tuple[PageName, int]] = []

    def on_cached(self, sequence: Sequence, pages: dict[PageName, int]) -> None:
        """Store a prompt's new pages at once, and those of all streams together, at `flush`."""
        if self._tiers and sequence.depths:
            self._kv_cache.pool.hold(pages.values())
            self._of_streams += pages.items()
        else:
            self._start(pages, sequence.reuse_interval, is_final=False)

    def flush(self) -> None:
        if named := self._of_streams:
            self._of_streams = []
            self._start(dict(named), None, is_final=False)
            self._kv_cache.pool.free(page for _, page in named)

    def on_finish(self, sequence: Sequence, snapshots: dict[PageName, int]) -> None:
        if self._tiers:
            self.flush()
            pages = self._kv_cache.named_pages(sequence, 0, sequence.num_cached_pages) | snapshots
            self._start(pages, sequence.reuse_interval, is_final=True)

    def end(self, ended: CopyEnded) -> None:
        store = self.pop(ended.number)
        self._cancelled.discard(ended.number)
        self._backlogs[store.tier] -= 1
        store.tier.on_ended(ended)
        self._kv_cache.pool.mark_stored(compress(store.pinned, ended.done))
        self._kv_cache.pool.free(store.pinned)  # with no new version, or each would force a scan

    def cancel_slow(self, lacks_pages: bool) -> None:
        """`lacks_pages` says that a request is waiting for pages."""
        now = self._clock()
        self._cancel(self._begun_by(now - _PATIENCE_S))
        if lacks_pages:
            self.cancel_pinning(now - _PATIENCE_IN_NEED_S)

    def cancel_pinning(self, begun_by: float = math.inf) -> list[int]:
        """Cancel and return the stores that pin pages which nobody else holds."""
        if not (old := self._begun_by(begun_by)):
            return []
        freed = self._kv_cache.pool.freed_by(chain(*(each.pinned for each in self.values())))
        self._cancel(pinning := [each for each in old if not freed.isdisjoint(self[each].pinned)])
        return pinning

    def _begun_by(self, time: float) -> list[int]:
        return list(takewhile(lambda number: self[number].began <= time, self))

    def _cancel(self, numbers: list[int]) -> None:
        for number in numbers:
            if number not in self._cancelled:
                self._cancelled.add(number)
                self[number].tier.cancel(number)

    def _start(
        self, pages: dict[PageName, int], reuse_interval: int | None, is_final: bool
    ) -> None:
        if not pages:
            return
        for tier in self._tiers:
            is_behind = not is_final and self._backlogs[tier] >= _MAX_BACKLOG
            if not is_behind and (started := tier.store(pages, reuse_interval, is_final)):
                number, read = started
                self._kv_cache.pool.hold(read)
                self[number] = Store(tier, read, self._clock())
                self._backlogs[tier] += 1
