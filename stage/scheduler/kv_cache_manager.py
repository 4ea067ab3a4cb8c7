"""The pages, slots and host copies that sequences hold."""

import math
from typing import Protocol

from stage.api import PAGE_TOKENS, Leg, hittable_pages, prefix_hashes
from stage.cache.id_allocator import Allocator
from stage.cache.layout import pages_for
from stage.cache.page_pool import PagePool
from stage.scheduler.sequence import RequestStatus, Sequence
from stage.settings import StageSettings


class Swapper(Protocol):
    """Copies a sequence that has nothing in flight to host memory and back."""

    def save(self, sequence: Sequence, pages: int) -> object:
        """Its first `pages` pages, and its hidden state."""

    def restore(self, sequence: Sequence, snapshot: object, cached: int) -> None:
        """Into its new pages and slot, leaving out the first `cached` pages."""


class Memory:
    def __init__(self, settings: StageSettings, pages: int, swapper: Swapper) -> None:
        self.pages = PagePool(pages)
        self.slots = Allocator(settings.max_num_seqs)
        self.swapped: dict[Sequence, tuple[object, int]] = {}  # a host copy and its pages
        self.evictions = {"copy": 0, "replay": 0}
        self.gains = 0  # counts the events after which a blocked request might fit
        self._settings = settings
        self._swapper = swapper
        self._watermark = math.ceil(settings.watermark * pages)

    def shortfall(self, sequence: Sequence) -> int:
        """How many more pages must be free before the sequence may take its own."""
        if sequence.pages:
            return 0
        needed = self.pages.cost(self._hits(sequence), self._pages_to_start(sequence))
        # The watermark is room for others to grow, so a request that is alone may take it.
        kept = self._watermark if self.pages.used else 0
        return max(0, needed + kept - self.pages.free)

    def take_pages(self, sequence: Sequence) -> None:
        hits = self._hits(sequence)
        sequence.pages = self.pages.take(self._pages_to_start(sequence), hits)
        sequence.published = len(hits)
        sequence.computed = max(sequence.computed, len(hits) * PAGE_TOKENS)
        if sequence.cached_tokens is None:  # finding its own pages after preemption saves nothing
            sequence.cached_tokens = sequence.computed

    def catch_up(self, sequence: Sequence) -> None:
        """Before its next chunk, take the pages that others have cached since it was admitted."""
        first = sequence.published
        if sequence.tickets or sequence.computed // PAGE_TOKENS != first:
            return  # the pages to be replaced may be in use
        if not (hits := self._hits(sequence, first)):
            return
        blank = sequence.pages[first : first + len(hits)]
        sequence.pages[first : first + len(hits)] = self.pages.take(len(hits), hits)
        self.pages.give_back(blank)
        sequence.published += len(hits)
        saved = sequence.published * PAGE_TOKENS - sequence.computed
        sequence.computed += saved
        # After a preemption it may be saving the same tokens again.
        sequence.cached_tokens = min(sequence.computed, (sequence.cached_tokens or 0) + saved)
        self.gains += 1

    def take_slot(self, sequence: Sequence) -> None:
        (sequence.slot,) = self.slots.take(1)
        if copy := self.swapped.pop(sequence, None):
            self._swapper.restore(sequence, copy[0], sequence.published)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for that many tokens in all, if the pool has it."""
        lacking = pages_for(tokens) - len(sequence.pages)
        if 0 < lacking <= self.pages.free:
            sequence.pages += self.pages.take(lacking)
            return True
        return lacking <= 0

    def publish(self, sequence: Sequence, written: int) -> None:
        """Cache the prompt's full pages among the first `written` tokens."""
        if not sequence.depths and sequence.request.leg is not Leg.EXPORT:
            written = min(written, sequence.prompt_len - 1)  # the first coda may write KV there
        for prefix in sequence.hashes[sequence.published : written // PAGE_TOKENS]:
            self.pages.publish(prefix, sequence.pages[sequence.published])
            sequence.published += 1
            self.gains += 1

    def evict(self, sequence: Sequence) -> None:
        """Take all that it holds. It keeps its progress only if host memory has room for a copy."""
        assert not sequence.tickets and sequence.lease is None
        if sequence.chunk:
            sequence.chunk, sequence.depth = None, 0
        written = pages_for(min(sequence.computed + 1, len(sequence.tokens)))
        in_host = sum(pages for _, pages in self.swapped.values())
        if in_host + written <= self._settings.swap_share * self.pages.total:
            self.swapped[sequence] = self._swapper.save(sequence, written), written
            self.evictions["copy"] += 1
        else:
            sequence.computed, sequence.depth, sequence.exit = 0, 0, None
            self.evictions["replay"] += 1
        self._free_slot(sequence)
        self._free_pages(sequence)

    def release(self, sequence: Sequence) -> None:
        """Free whatever the sequence is done with and neither the device nor a lease can touch."""
        if sequence.tickets or sequence.status is RequestStatus.ACTIVE:
            return
        self._free_slot(sequence)
        if sequence.status is RequestStatus.FINISHED:
            self._free_pages(sequence, keep=pages_for(sequence.prompt_len) if sequence.lease else 0)
            self.swapped.pop(sequence, None)

    def _pages_to_start(self, sequence: Sequence) -> int:
        """At least enough for one more token, so that whatever is admitted advances."""
        is_reserved = self._settings.page_growth == "reserved"
        return pages_for(sequence.final_len if is_reserved else len(sequence.tokens))

    def _hits(self, sequence: Sequence, first: int = 0) -> list[int]:
        if not self._settings.enable_prefix_caching:
            return []
        if not sequence.hashes:
            sequence.hashes = prefix_hashes(sequence.request.prompt)
        if sequence.is_scored:  # KV holds no logits
            return []
        return self.pages.lookup(sequence.hashes[first : hittable_pages(sequence.prompt_len)])

    def _free_slot(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self.slots.give_back([sequence.slot])
            sequence.slot = None
            self.gains += 1

    def _free_pages(self, sequence: Sequence, keep: int = 0) -> None:
        self.pages.give_back(sequence.pages[keep:])
        sequence.pages = sequence.pages[:keep]
        self.gains += 1
