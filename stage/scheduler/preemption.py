"""Chooses who gives up pages when a sequence cannot grow, or a more urgent one cannot enter."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from stage.api import Request
from stage.connector import Cause
from stage.scheduler.queues import WorkQueues
from stage.scheduler.resources.kv_cache_manager import Allocation, KVCacheManager
from stage.scheduler.resources.leases import Lease, Leases
from stage.scheduler.sequence import Sequence
from stage.scheduler.shares import Shares
from stage.scheduler.sources.stores import Stores


class Victim(NamedTuple):
    """A sequence, a lease, or a sequence with its lease."""

    priority: int
    sequence: Sequence | None
    lease: Lease | None
    pages: list[int]


@dataclass(frozen=True)
class Preemption:
    _kv_cache: KVCacheManager
    _queues: WorkQueues
    _leases: Leases
    _stores: Stores
    _shares: Shares

    def victim_for_growth(self, growing: Sequence) -> Victim:
        """Choose among the running sequences. Growth revokes no lease but the sequence's own."""
        others = [each for each in self._queues.running if each not in self._leases.of]
        among = [growing] if growing.has_stale_kv else [*others, growing]
        return max(map(self._victim, among), key=self._rank)

    def victims_for_admission(self, request: Request, allocation: Allocation) -> list[Victim]:
        """Return those that must go to admit a request, and none in vain.

        They have a lower priority, or a tenant that is far above its share.
        """
        kv_cache, leases, priority = self._kv_cache, self._leases, request.priority
        running = (each for each in self._queues.running if each not in leases.of)
        lower = [self._victim(each) for each in running if each.request.priority > priority]
        lower += map(self._victim, self._shares.victims_for(request, self._queues.running))
        lower += (
            Victim(lease.priority, lease.sequence, lease, pages)
            for lease in leases.values()
            if lease.priority > priority and not lease.ended_by and (pages := lease.pages)
        )
        ending = [each.pinned for each in leases.values() if each.ended_by is Cause.REVOKED]
        ending += (each.pinned for each in self._stores.values())

        def suffice(victims: list[Victim]) -> bool:
            leaving = [each.sequence for each in victims if each.sequence]
            dropped = chain(*ending, *(each.pages for each in victims))
            return kv_cache.has_slots(allocation, leaving) and kv_cache.fits(allocation, dropped)

        if not (lower and suffice(lower)):
            return []
        lower.sort(key=self._rank, reverse=True)
        needed = bisect_left(range(len(lower)), True, key=lambda count: suffice(lower[:count]))
        victims = lower[:needed]
        for spared in reversed(victims[:-1]):  # the last is needed, but may make others needless
            if suffice(rest := [each for each in victims if each is not spared]):
                victims = rest
        return victims

    def _victim(self, sequence: Sequence) -> Victim:
        lease = self._leases.of.get(sequence)
        pages = lease.pages if lease else sequence.page_tables.pages
        return Victim(sequence.request.priority, sequence, lease, pages)

    def _rank(self, victim: Victim) -> tuple[int, bool, bool, bool, int]:
        """Prefer the lowest priority, a tenant above its share, no lease, progress, most pages."""
        sequence, freed = victim.sequence, len(self._kv_cache.pool.freed_by(victim.pages))
        is_above = bool(sequence and self._shares.is_above_share(sequence.request))
        has_advanced = bool(sequence and sequence.has_advanced)
        return victim.priority, is_above, victim.lease is None, has_advanced, freed
