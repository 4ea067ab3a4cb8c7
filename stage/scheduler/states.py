"""The recurrent states that sequences hold, and the snapshots of them in the prefix cache.

A pass reads the state at its span's start from one block of pages, and writes later ones to blocks.
It overwrites the one that it has read, unless that is to become a snapshot or is one. So no state
is ever copied. A sequence is admitted with the blocks that it needs. Any further one, for a
snapshot or a draft, is taken only if the pool has room.
"""

from collections import abc

from stage.api import PAGE_TOKENS, snapshot_name
from stage.cache.kinds import Recurrent
from stage.cache.page_pool import PageName, PagePool
from stage.cache.page_tables import NO_PAGE
from stage.scheduler.sequence import HeldStates, Sequence
from stage.settings import StageSettings

_MIN_FORK_TOKENS = 2 * PAGE_TOKENS  # that the snapshot at a fork must save


class States:
    def __init__(
        self, kind: Recurrent, pool: PagePool, settings: StageSettings, watermark: int
    ) -> None:
        self._kind, self._pool, self._settings, self._watermark = kind, pool, settings, watermark
        self._group = len(pool.cached) - 1
        self._forks: set[int] = set()  # the last pages of the snapshots at which prompts part

    def begin(self, sequence: Sequence, position: int, is_snapshot: bool) -> None:
        """Note that a sequence's first block has the state at this position, or will have."""
        sequence.states = held = HeldStates({position: 0})
        if is_snapshot:
            held.cached, held.spare = {position}, [1]
        ends = [sequence.history_len, sequence.prefill_len if sequence.depths else 0]
        borders = [end - end % PAGE_TOKENS for end in ends if self._settings.enable_prefix_caching]
        held.wanted = {border: False for border in borders if border > position}

    def want_fork(self, sequence: Sequence, position: int) -> None:
        """Have a snapshot made where a prompt parts from cached pages that have none."""
        if position >= sequence.num_computed + _MIN_FORK_TOKENS:
            sequence.states.wanted[position] = True

    def pages(self, sequence: Sequence, position: int) -> list[int]:
        entries = self._entries(sequence.states.blocks[position])
        return sequence.page_tables.by_group[self._group][entries.start : entries.stop]

    def room_for_drafts(self, sequence: Sequence, drafts: int) -> int:
        """Return for how many of these drafts there are blocks. A snapshot comes first."""
        self._recycle(sequence, start := sequence.num_computed)
        kept = self._is_kept(sequence, start)
        self._reserve(sequence, drafts + kept)
        return max(0, min(drafts, len(sequence.states.spare) - kept))

    def advance(self, sequence: Sequence, start: int, stops: abc.Sequence[int]) -> tuple[int, ...]:
        """Return the block that a pass reads, and those that get its states at `stops`."""
        held = sequence.states
        source = held.blocks[start]
        if start % PAGE_TOKENS and len(stops) == 1 and start == max(held.blocks):  # most steps
            held.blocks[stops[0]] = held.blocks.pop(start)
            return source, source
        self._recycle(sequence, start)
        if not (self._is_kept(sequence, start) and self._reserve(sequence, len(stops))):
            held.spare.append(held.blocks.pop(start))
        targets = [held.spare.pop() for _ in stops]
        held.blocks.update(zip(stops, targets, strict=True))
        return source, *targets

    def cache_wanted(
        self, sequence: Sequence, written: int, hashes: list[bytes]
    ) -> dict[PageName, int]:
        """Cache and return the wanted snapshots among the first `written` tokens.

        `hashes` are those of the pages that the sequence may share.
        """
        held, named = sequence.states, dict[PageName, int]()
        for position in [each for each in held.wanted if each <= written]:
            is_fork = held.wanted.pop(position)
            if position in held.blocks and position <= len(hashes) * PAGE_TOKENS:
                can_go_on = position < max(held.blocks) or self._reserve(sequence, 1)
                named |= self._cache(sequence, position, hashes, is_fork) if can_go_on else {}
        return named

    def release_snapshots(self, sequence: Sequence, written: int) -> None:
        """Let go of the snapshots that no pass in flight reads any more."""
        held = sequence.states
        for position in [each for each in held.cached if each < written]:
            self._pool.free(self.pages(sequence, position))
            held.cached.remove(position)
            entries = self._entries(held.blocks.pop(position))
            sequence.page_tables.write(self._group, dict.fromkeys(entries, NO_PAGE))

    def cache_last_border(self, sequence: Sequence, hashes: list[bytes]) -> dict[PageName, int]:
        """Cache the snapshot of a reply that stops here, within these hashes, and return it."""
        position = self._last_border(sequence, len(hashes) * PAGE_TOKENS)
        return self._cache(sequence, position, hashes, is_fork=False) if position else {}

    def review(self, sequence: Sequence, hashes: list[bytes]) -> dict[PageName, int]:
        """Return the snapshots on a finished sequence's chain that are still worth keeping.

        Those of earlier turns are the first to be evicted, unless other prompts part there.
        """
        pool, cached, kept = self._pool, self._pool.cached[self._group], dict[PageName, int]()
        for pages, prefix_hash in enumerate(hashes, start=1):
            if (last := cached.get(snapshot_name(prefix_hash))) is None or pool.is_expired(last):
                continue
            names = filter(cached.__contains__, self._kind.names(hashes, pages))
            named = {(self._group, name): cached[name] for name in names}
            if last in self._forks or pages >= sequence.history_len // PAGE_TOKENS:
                kept |= named
            else:
                pool.expire(list(named.values()))
        return kept

    def _cache(
        self, sequence: Sequence, position: int, hashes: list[bytes], is_fork: bool
    ) -> dict[PageName, int]:
        names = self._kind.names(hashes, position // PAGE_TOKENS)
        pages = self.pages(sequence, position)
        named = {(self._group, name): page for name, page in zip(names, pages, strict=True)}
        self._pool.cache(named, is_spare=False)  # no other worker has it
        self._pool.expect(pages, sequence.reuse_interval)
        (self._forks.add if is_fork else self._forks.discard)(pages[-1])
        sequence.states.cached.add(position)
        return named

    def _last_border(self, sequence: Sequence, limit: int) -> int:
        """Return the reply's last page border up to `limit` whose state is held, or else 0."""
        if not self._settings.enable_prefix_caching:
            return 0
        borders = (each for each in sequence.states.blocks if not each % PAGE_TOKENS)
        return max((each for each in borders if sequence.prompt_len <= each <= limit), default=0)

    def _is_kept(self, sequence: Sequence, position: int) -> bool:
        held = sequence.states
        if position % PAGE_TOKENS or not position:
            return False
        is_wanted = position in held.cached or position in held.wanted
        return is_wanted or position == self._last_border(sequence, position)

    def _recycle(self, sequence: Sequence, start: int) -> None:
        """Reuse the blocks of refused drafts, and of earlier states that will be no snapshot."""
        held = sequence.states
        if len(held.blocks) > 1:
            kept = {start, self._last_border(sequence, start), *held.cached, *held.wanted}
            held.spare += [held.blocks.pop(each) for each in sorted(held.blocks.keys() - kept)]

    def _reserve(self, sequence: Sequence, count: int) -> bool:
        """Try to have so many spare blocks, and return whether there are."""
        held, pool = sequence.states, self._pool
        while len(held.spare) < count:
            unused = {*range(self._settings.state_blocks)} - {*held.blocks.values(), *held.spare}
            if not unused or pool.num_free - self._kind.pages < self._watermark:
                return False
            held.spare.append(block := min(unused))
            pages = zip(self._entries(block), pool.allocate(self._kind.pages), strict=True)
            sequence.page_tables.write(self._group, dict(pages))
        return True

    def _entries(self, block: int) -> range:
        return range(block * self._kind.pages, (block + 1) * self._kind.pages)
