"""Preempts running sequences, when one cannot grow or one of higher priority cannot get in."""

from collections.abc import Iterable
from dataclasses import dataclass

from stage.scheduler.admission import Admission
from stage.scheduler.kv_cache_manager import KVCacheManager
from stage.scheduler.queues import WorkQueues
from stage.scheduler.sequence import Sequence
from stage.scheduler.transitions import Transitions


@dataclass
class Preemptor:
    admission: Admission
    kv_cache: KVCacheManager
    queues: WorkQueues
    transitions: Transitions
    _checked_scan: int = 0

    def must_preempt(self) -> bool:
        """Priorities are compared only if admission has rescanned its queue, to keep steps fast."""
        is_new, self._checked_scan = self._checked_scan < self.admission.scans, self.admission.scans
        return bool(self.queues.awaiting_page or (is_new and self._outranked()))

    def preempt(self) -> None:
        """Make room. No batch may be in flight, since a victim could be in it."""
        while self.queues.awaiting_page:
            sequence = min(self.queues.awaiting_page, key=lambda each: each.sort_key)
            if self.kv_cache.grow(sequence, sequence.num_computed + 1):
                del self.queues.awaiting_page[sequence]
                self.transitions.resume(sequence)
            else:
                self._preempt_one([sequence] if sequence.has_stale_kv else self._preemptible())
        while victims := self._outranked():
            self._preempt_one(victims)
        self.admission.rescan()

    def _outranked(self) -> list[Sequence]:
        """Return those of lower priority (a larger number) whose pages would admit the head."""
        head, pool = self.admission.waiting.first(), self.kv_cache.pool
        if head is None or self.admission.fits(head):
            return []
        lower = [s for s in self._preemptible() if s.request.priority > head.request.priority]
        held = pool.num_freed_by(page for each in lower for page in each.page_table)
        return lower if held >= min(self.kv_cache.num_missing_pages(head), pool.num_used) else []

    def _preemptible(self) -> Iterable[Sequence]:
        """A sequence with a lease must stay, since a peer may be reading its pages."""
        return (each for each in self.queues.running if each.lease is None)

    def _preempt_one(self, among: Iterable[Sequence]) -> None:
        """Prefer the lowest priority, then progress since admission, then the most pages freed."""
        freed = self.kv_cache.pool.num_freed_by
        victim = max(among, key=lambda s: (s.request.priority, s.has_advanced, freed(s.page_table)))
        self.admission.remove(victim)
        self.kv_cache.preempt(victim)
        self.admission.enqueue(victim)
