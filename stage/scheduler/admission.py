"""Chooses the waiting sequences that pages and slots allow in."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from stage.scheduler.queues import WorkQueues
from stage.scheduler.resources.kv_cache_manager import Allocation, KVCacheManager
from stage.scheduler.resources.leases import Leases
from stage.scheduler.sequence import Sequence, Wait, WorkKey
from stage.scheduler.shares import Shares
from stage.scheduler.sources.loads import Loads
from stage.settings import StageSettings

_CHUNKS_AHEAD = 2  # a prompt is held back while those before it can fill this many batches


class Candidate(NamedTuple):
    sequence: Sequence
    allocation: Allocation | None  # None after an import or a load, when it has its pages and slot
    importer: str | None  # of an export


@dataclass
class Admission:
    """New prompts, imports and preempted requests all enter here, under the same checks."""

    _settings: StageSettings
    _kv_cache: KVCacheManager
    _queues: WorkQueues
    _leases: Leases
    _loads: Loads
    _shares: Shares
    head: Candidate | None = None  # the first that did not fit in the last scan
    held_back: Sequence | None = None  # the first prompt that it left until others have advanced
    full_shares: set[object] = field(default_factory=set)  # the readers that it passed over
    received: list[Sequence] = field(default_factory=list)  # those whose reads have ended

    @property
    def next_up(self) -> list[Sequence]:
        return list(filter(None, (self.head and self.head.sequence, self.held_back)))

    def scan(self) -> Iterator[Candidate]:
        """Yield those that may enter. Each must have been given its pages before the next."""
        self.head, self.held_back, candidates = None, None, self._candidates()
        for candidate in candidates:
            if not self._fits(candidate):
                self.head = candidate
                # Exports that were skipped for their reader's share must not overtake it later.
                if candidate.sequence is not self._queues.waiting[0]:
                    self._queues.put_first(candidate.sequence)
                yield from self._bypass(candidate, islice(candidates, self._settings.max_scan - 1))
                break
            yield candidate
        # The head may be waiting for the very pages that a finished import behind it holds.
        received, self.received = self.received, []
        waiting = self._queues[Wait.ADMISSION]
        yield from (Candidate(each, None, None) for each in received if each in waiting)

    def _candidates(self) -> Iterator[Candidate]:
        """Yield the waiting sequences in order, but for the exports of readers that are full."""
        self.full_shares = full = set()
        for sequence in self._shares.in_order(self._queues.waiting):
            lease = self._leases.of.get(sequence)
            if lease and lease.reader in full:
                continue
            importer = lease.importer if lease else None
            if sequence.slot is not None:
                yield Candidate(sequence, None, None)
                continue
            if lease and not importer:
                yield Candidate(sequence, self._kv_cache.plan_import(sequence), None)
                continue
            if not sequence.depths and (self.held_back or self._would_only_wait(sequence)):
                self.held_back = self.held_back or sequence
                continue
            allocation = self._kv_cache.plan(sequence)
            if lease and not self._leases.is_within_share(lease, allocation):
                full.add(lease.reader)
            elif with_loads := self._with_loads(sequence, allocation):
                yield Candidate(sequence, with_loads, importer)

    def _with_loads(self, sequence: Sequence, local: Allocation) -> Allocation | None:
        """Add the loads that pay. Return None if it should wait for another sequence's instead.

        Planning them is costly, so that is not done for a sequence that has to wait anyway.
        """
        if not self._has_room(local):
            return local
        longer = self._loads.lengthen(sequence, local)
        if self._loads.overlaps(longer):
            return None
        return longer if longer is local or self._has_room(longer) else local

    def _would_only_wait(self, prompt: Sequence) -> bool:
        """Return whether other prompts keep the device busy until a later scan.

        Its pages would then only push conversations out of the cache, and keep short prompts out.
        """
        if self._settings.kv_layout == "shared":
            return False  # a chunk has one token, so it takes many prompts to fill a batch
        queues, key_of, key = self._queues, self._shares.key, self._shares.key(prompt)
        prompts = (*queues[queues.chunk_work], *queues[WorkKey.PROMPT_RECURRENT])
        ahead = sum(each.prefill_len - each.num_computed for each in prompts if key_of(each) < key)
        return ahead >= _CHUNKS_AHEAD * self._settings.token_budget

    def _fits(self, candidate: Candidate) -> bool:
        return not candidate.allocation or self._has_room(candidate.allocation)

    def _has_room(self, allocation: Allocation) -> bool:
        return self._kv_cache.has_slots(allocation) and self._kv_cache.fits(allocation)

    def _bypass(self, head: Candidate, others: Iterable[Candidate]) -> Iterator[Candidate]:
        """Let others of its priority pass a blocked head. `max_bypass` bounds how often.

        If all that it lacks is a slot for its adapter, requests for the base do not count.
        """
        blocked, max_bypass, kv_cache = [head.sequence], self._settings.max_bypass, self._kv_cache
        allowed = max_bypass - head.sequence.times_bypassed
        awaits_adapter = bool(
            head.allocation and head.sequence.adapter and kv_cache.fits(head.allocation)
        )
        for candidate in (
            others if (allowed > 0 or awaits_adapter) and kv_cache.slots.num_free else ()
        ):
            sequence = candidate.sequence
            if sequence.request.priority > head.sequence.request.priority:
                break
            if awaits_adapter and not sequence.adapter and self._fits(candidate):
                yield candidate
            elif (
                allowed > 0
                and candidate.importer in (None, head.importer)
                and self._fits(candidate)
            ):
                yield candidate
                allowed -= 1
                for other in blocked:
                    other.times_bypassed += 1
            else:
                blocked.append(sequence)
                allowed = min(allowed, max_bypass - sequence.times_bypassed)
                awaits_adapter &= bool(sequence.adapter)  # the base may not be passed for ever
            if allowed <= 0 and not awaits_adapter:
                break
