"""Admits waiting sequences as pages and slots allow."""

from dataclasses import dataclass, field

from stage.scheduler.kv_cache_manager import KVCacheManager
from stage.scheduler.queues import WaitingQueue, WorkQueues
from stage.scheduler.sequence import RequestStatus, Sequence
from stage.scheduler.transitions import Transitions
from stage.settings import StageSettings


@dataclass
class Admission:
    """New prompts, imports and preempted requests all enter here, under the same checks."""

    _settings: StageSettings
    _kv_cache: KVCacheManager
    _queues: WorkQueues
    _transitions: Transitions
    waiting: WaitingQueue = field(default_factory=WaitingQueue)
    scans: int = 0
    _slot_reserved: set[Sequence] = field(default_factory=set)  # imports that are being received
    _scanned_version: int | None = None  # of the KV cache, or None to force a scan

    def enqueue(self, sequence: Sequence) -> None:
        sequence.status = RequestStatus.WAITING
        self.waiting.add(sequence)
        self.rescan()

    def remove(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        self._slot_reserved.discard(sequence)
        self._queues.remove(sequence)
        self.rescan()

    def rescan(self) -> None:
        """Make the next `admit` scan the queue even if no memory has been freed."""
        self._scanned_version = None

    def admit(self) -> list[Sequence]:
        """Let sequences in, and return the imports that now have pages to read into."""
        if self._queues.awaiting_page or self._scanned_version == self._kv_cache.version:
            return []
        entered = []
        while (head := self.waiting.first()) and self.fits(head):
            entered.append(self._enter(head))
        if head:
            entered += self._bypass(head)
        # The head may be waiting for the very pages that a finished import behind it holds.
        while sequence := self.waiting.first_with_pages():
            self._enter(sequence)
        self._scanned_version, self.scans = self._kv_cache.version, self.scans + 1
        return [sequence for sequence in entered if sequence.status is RequestStatus.RECEIVING]

    def fits(self, sequence: Sequence) -> bool:
        reserved = self._slot_reserved
        has_slot = sequence in reserved or self._kv_cache.slots.num_free > len(reserved)
        return has_slot and not self._kv_cache.num_missing_pages(sequence)

    def _enter(self, sequence: Sequence) -> Sequence:
        self.waiting.discard(sequence)
        if not sequence.page_table:
            self._kv_cache.allocate(sequence)
        if sequence.awaits_import:
            sequence.status = RequestStatus.RECEIVING
            self._slot_reserved.add(sequence)
        else:
            self._slot_reserved.discard(sequence)
            self._kv_cache.allocate_slot(sequence)
            self._transitions.start(sequence)
        return sequence

    def _bypass(self, head: Sequence) -> list[Sequence]:
        """Let others of its priority pass a blocked head. `max_bypass` bounds how often."""
        blocked, entered = [head], []
        allowed = self._settings.max_bypass - head.times_bypassed
        for sequence in self.waiting.front(self._settings.max_scan)[1:]:
            if allowed <= 0 or sequence.request.priority > head.request.priority:
                break
            if self.fits(sequence):
                entered.append(self._enter(sequence))
                allowed -= 1
                for other in blocked:
                    other.times_bypassed += 1
            else:
                blocked.append(sequence)
                allowed = min(allowed, self._settings.max_bypass - sequence.times_bypassed)
        return entered
