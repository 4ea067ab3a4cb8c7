"""Allocates and frees the KV pages, slots and host copies of sequences."""

import math
from typing import Protocol

from stage.api import PAGE_TOKENS, Phase, max_cached_pages, prefix_hashes
from stage.cache.id_allocator import IdAllocator
from stage.cache.layout import pages_for
from stage.cache.page_pool import PagePool
from stage.scheduler.sequence import RequestStatus, Sequence
from stage.settings import StageSettings


class Swapper(Protocol):
    """Copies a sequence that has nothing in flight to host memory and back."""

    def swap_out(self, sequence: Sequence, pages: int) -> object:
        """Return a host copy of the sequence's first `pages` pages and its hidden state."""

    def swap_in(self, sequence: Sequence, snapshot: object, cached: int) -> None:
        """Restore a host copy into the sequence's slot and its pages after the first `cached`."""


class KVCacheManager:
    def __init__(self, settings: StageSettings, pages: int, swapper: Swapper) -> None:
        self.pool = PagePool(pages)
        self.slots = IdAllocator(settings.max_num_seqs)
        self.swapped: dict[Sequence, tuple[object, int]] = {}  # a host copy and its pages
        self.preemptions = {"copy": 0, "replay": 0}
        self.version = 0  # counts the events after which a blocked request might fit
        self._settings = settings
        self._swapper = swapper
        self._watermark = math.ceil(settings.watermark * pages)

    def num_missing_pages(self, sequence: Sequence) -> int:
        """Return how many more pages must be free before the sequence can be admitted."""
        if sequence.page_table:
            return 0
        hits = self._find_cache_hits(sequence)
        needed = self.pool.num_needed(hits, self._pages_to_start(sequence))
        # The watermark is room for others to grow, so a request that is alone may take it.
        kept = self._watermark if self.pool.num_used else 0
        return max(0, needed + kept - self.pool.num_free)

    def allocate(self, sequence: Sequence) -> None:
        hits = self._find_cache_hits(sequence)
        sequence.page_table = self.pool.allocate(self._pages_to_start(sequence), hits)
        sequence.num_cached_pages = len(hits)
        sequence.num_computed = max(sequence.num_computed, len(hits) * PAGE_TOKENS)
        if sequence.cached_tokens is None:  # finding its own pages after preemption saves nothing
            sequence.cached_tokens = sequence.num_computed

    def adopt_cached_pages(self, sequence: Sequence) -> None:
        """Give a sequence the prefix pages that others have cached since it was admitted."""
        first = sequence.num_cached_pages
        if sequence.num_tickets or sequence.num_computed // PAGE_TOKENS != first:
            return  # the pages to be replaced may be in use
        if not (hits := self._find_cache_hits(sequence, first)):
            return
        blank = sequence.page_table[first : first + len(hits)]
        sequence.page_table[first : first + len(hits)] = self.pool.allocate(len(hits), hits)
        self.pool.free(blank)
        sequence.num_cached_pages += len(hits)
        saved = sequence.num_cached_pages * PAGE_TOKENS - sequence.num_computed
        sequence.num_computed += saved
        # After a preemption it may be saving the same tokens again.
        sequence.cached_tokens = min(sequence.num_computed, (sequence.cached_tokens or 0) + saved)
        self.version += 1

    def allocate_slot(self, sequence: Sequence) -> None:
        (sequence.slot,) = self.slots.allocate(1)
        if copy := self.swapped.pop(sequence, None):
            self._swapper.swap_in(sequence, copy[0], sequence.num_cached_pages)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Extend a page table to hold `tokens` tokens, and return whether that was possible."""
        if sequence.is_short and tokens > sequence.short_context:
            return False  # it has to be preempted, and to replay with LongRoPE's long factors
        lacking = pages_for(tokens) - len(sequence.page_table)
        if 0 < lacking <= self.pool.num_free:
            sequence.page_table += self.pool.allocate(lacking)
            return True
        return lacking <= 0

    def cache_full_pages(self, sequence: Sequence, written: int) -> None:
        """Cache the prompt's full pages among the first `written` tokens."""
        if not sequence.depths and sequence.request.phase is not Phase.EXPORT:
            written = min(written, sequence.prompt_len - 1)  # the first coda may write KV there
        for prefix in sequence.page_hashes[sequence.num_cached_pages : written // PAGE_TOKENS]:
            self.pool.cache(prefix, sequence.page_table[sequence.num_cached_pages])
            sequence.num_cached_pages += 1
            self.version += 1

    def clear_cache(self) -> None:
        self.pool.clear_cache()
        self.version += 1

    def preempt(self, sequence: Sequence) -> None:
        """Free a sequence's pages and slot. KV that is still of use is swapped out if it fits."""
        assert not sequence.num_tickets and sequence.lease is None
        sequence.drop_drafts()
        if sequence.chunk:
            sequence.chunk, sequence.depth = None, 0
        written = pages_for(min(sequence.num_computed + 1, len(sequence.tokens)))
        in_host = sum(pages for _, pages in self.swapped.values())
        if sequence.has_stale_kv:
            sequence.is_short, sequence.page_hashes = False, []
            sequence.rewind()
        elif in_host + written <= self._settings.swap_share * self.pool.total:
            self.swapped[sequence] = self._swapper.swap_out(sequence, written), written
            self.preemptions["copy"] += 1
        else:
            sequence.rewind()
            self.preemptions["replay"] += 1
        self._free_slot(sequence)
        self._free_pages(sequence)

    def free(self, sequence: Sequence) -> None:
        """Free whatever the sequence is done with and neither the device nor a lease can touch."""
        if sequence.num_tickets or sequence.status is RequestStatus.ACTIVE:
            return
        self._free_slot(sequence)
        if sequence.status is RequestStatus.FINISHED:
            self._free_pages(sequence, keep=pages_for(sequence.prompt_len) if sequence.lease else 0)
            self.swapped.pop(sequence, None)

    def _pages_to_start(self, sequence: Sequence) -> int:
        """Return the pages to allocate at admission. They hold at least one more token."""
        is_reserved = self._settings.page_growth == "reserved"
        return pages_for(sequence.max_kv_len if is_reserved else len(sequence.tokens))

    def _find_cache_hits(self, sequence: Sequence, first: int = 0) -> list[int]:
        if not self._settings.enable_prefix_caching:
            return []
        if not sequence.page_hashes:
            at_full_depth = sequence.request.prompt[: sequence.exit_from]
            sequence.page_hashes = prefix_hashes(at_full_depth, sequence.cache_salt)
        if sequence.needs_prompt_logprobs:  # KV holds no logits
            return []
        last = max_cached_pages(sequence.prompt_len)
        return self.pool.find_cached_prefix(sequence.page_hashes[first:last])

    def _free_slot(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self.slots.free([sequence.slot])
            sequence.slot = None
            self.version += 1

    def _free_pages(self, sequence: Sequence, keep: int = 0) -> None:
        self.pool.free(sequence.page_table[keep:])
        sequence.page_table = sequence.page_table[:keep]
        self.version += 1
