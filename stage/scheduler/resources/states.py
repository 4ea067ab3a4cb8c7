"""The recurrent states that sequences hold, and the snapshots of them in the prefix cache.

A pass reads the state at its span's start from one block of pages, and writes later ones to blocks.
It overwrites the one that it has read, unless that is to become a snapshot or is one. So no state
is ever copied. A sequence is admitted with the blocks that it needs. Any further one, for a
snapshot or a draft, is taken only if the pool has room, and given back when others wait for pages.
"""

from collections import abc

from stage.api import PAGE_TOKENS, snapshot_name
from stage.cache.kinds import Recurrent
from stage.cache.page_pool import PageName, PagePool
from stage.cache.page_tables import NO_PAGE
from stage.scheduler.sequence import HeldStates, Sequence
from stage.settings import StageSettings

_MIN_FORK_TOKENS = 2 * PAGE_TOKENS  # that the snapshot at a fork must save
_MAX_SIZE_RATIO = (
    8  # of a snapshot's pages to those of its prefix, beyond which it is evicted first
)


class States:
    def __init__(
        self, kind: Recurrent, pool: PagePool, settings: StageSettings, watermark: int
    ) -> None:
        self._kind, self._pool, self._settings, self._watermark = kind, pool, settings, watermark
        self._group = len(pool.cached) - 1
        self.is_tight = False  # whether a request is waiting for pages
        # The last pages of the snapshots at which prompts part, and of those at users' turns.
        self._forks, self._anchors = set[int](), set[int]()

    def on_arrival(self, hashes: list[bytes]) -> None:
        """A snapshot that one conversation has left behind, and another prompt hits, is a fork."""
        cached = self._pool.cached[self._group]
        pages = self._kind.longest_hit(hashes, cached, len(hashes))
        if pages and self._pool.is_expired(last := cached[self._kind.names(hashes, pages)[-1]]):
            self._forks.add(last)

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
        if self.is_tight:
            return 0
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
        if self.is_tight:
            self._free_spares(sequence)
        return source, *targets

    def give_back(self, sequences: abc.Iterable[Sequence]) -> bool:
        """Free the blocks that these can do without, and return whether there were any."""
        before = self._pool.num_free
        for sequence in sequences:
            if not sequence.num_drafts:
                self._recycle(sequence, sequence.num_computed)
                self._free_spares(sequence)
        return self._pool.num_free > before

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
            held.cached.remove(position)
            self._free_block(sequence, held.blocks.pop(position))

    def cache_last_border(self, sequence: Sequence, hashes: list[bytes]) -> None:
        """Cache the snapshot of a reply that stops here, within these hashes."""
        if position := self._last_border(sequence, len(hashes) * PAGE_TOKENS):
            self._cache(sequence, position, hashes, is_fork=False)

    def review(self, sequence: Sequence, hashes: list[bytes]) -> dict[PageName, int]:
        """Return the snapshots on a finished sequence's chain that are still worth keeping.

        Those of earlier turns are the first to be evicted, unless other prompts part there. That of
        the user's latest turn stays too, since a template may drop later thoughts at the next one.
        """
        pool, cached, kept = self._pool, self._pool.cached[self._group], dict[PageName, int]()
        found = enumerate((cached.get(snapshot_name(each)) for each in hashes), start=1)
        lasts = {n: last for n, last in found if last is not None and not pool.is_expired(last)}
        border = sequence.history_len // PAGE_TOKENS
        if sequence.request.ends_with_user:
            self._anchors.difference_update(lasts.values())
            self._anchors.update([last for pages, last in lasts.items() if pages <= border][-1:])
        for pages, last in lasts.items():
            names = filter(cached.__contains__, self._kind.names(hashes, pages))
            named = {(self._group, name): cached[name] for name in names}
            is_needed = pages >= border or last in self._forks or last in self._anchors
            if is_needed and self._is_worth_its_size(pages):
                kept |= named
            else:
                pool.expire(list(named.values()))
        return kept

    def _is_worth_its_size(self, prefix_pages: int) -> bool:
        return prefix_pages * _MAX_SIZE_RATIO >= self._kind.pages

    def _cache(
        self, sequence: Sequence, position: int, hashes: list[bytes], is_fork: bool
    ) -> dict[PageName, int]:
        """Cache a snapshot, and return its pages if tiers should have them too."""
        names = self._kind.names(hashes, position // PAGE_TOKENS)
        pages = self.pages(sequence, position)
        named = {(self._group, name): page for name, page in zip(names, pages, strict=True)}
        self._pool.cache(named, is_spare=False)  # no other worker has it
        self._pool.expect(pages, sequence.reuse_interval)
        (self._forks.add if is_fork else self._forks.discard)(pages[-1])
        self._anchors.discard(pages[-1])
        sequence.states.cached.add(position)
        return named if self._is_worth_its_size(position // PAGE_TOKENS) else {}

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

    def _free_spares(self, sequence: Sequence) -> None:
        """A sequence whose latest state is a snapshot needs one, to write its next state to."""
        held = sequence.states
        while len(held.spare) > (max(held.blocks) in held.cached):
            self._free_block(sequence, held.spare.pop())

    def _free_block(self, sequence: Sequence, block: int) -> None:
        tables, entries = sequence.page_tables, self._entries(block)
        self._pool.free(tables.by_group[self._group][entries.start : entries.stop])
        tables.write(self._group, dict.fromkeys(entries, NO_PAGE))

    def _entries(self, block: int) -> range:
        return range(block * self._kind.pages, (block + 1) * self._kind.pages)
