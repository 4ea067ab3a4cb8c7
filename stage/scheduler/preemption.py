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
        """Priorities are compared only after a new admission scan, to keep a plain step cheap."""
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
                self._preempt_one(other for other in self.queues.running if other.lease is None)
        while victims := self._outranked():
            self._preempt_one(victims)
        self.admission.rescan()

    def _outranked(self) -> list[Sequence]:
        """Return the sequences of lower priority than a blocked head, if their pages suffice."""
        head, pool = self.admission.waiting.first(), self.kv_cache.pool
        if head is None or self.admission.fits(head):
            return []
        unleased = (each for each in self.queues.running if each.lease is None)
        lower = [each for each in unleased if each.request.priority > head.request.priority]
        held = pool.freed_by(page for each in lower for page in each.page_table)
        return lower if held >= min(self.kv_cache.num_missing_pages(head), pool.num_used) else []

    def _preempt_one(self, candidates: Iterable[Sequence]) -> None:
        """Choose by lowest priority, then by having made a token, then by most pages freed."""

        def rank(each: Sequence) -> tuple[int, bool, int]:
            pages = self.kv_cache.pool.freed_by(each.page_table)
            return each.request.priority, each.has_advanced, pages

        victim = max(candidates, key=rank)
        self.admission.remove(victim)
        self.kv_cache.preempt(victim)
        self.admission.enqueue(victim)
