"""Policies name the work queues that run next. They change speed, never output.

A policy yields the queues of each batch in one round, which repeats for ever. Empty queues are
skipped. Streams and prompts alternate within a round, so neither starves, and `max_prompt_batches`
bounds the prompts' batches between two of the streams'.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stage.scheduler.queues import WorkQueues
from stage.scheduler.sequence import Wait, WorkKey
from stage.settings import StageSettings

Works = tuple[WorkKey, ...]  # queues that share one batch

WAIT: Works = ()  # run nothing until a result has been collected
CHUNK, CHUNK_PRELUDE = (WorkKey.PROMPT_ATOMIC,), (WorkKey.PROMPT_PRELUDE,)
CHUNK_LOOP, LOOP = (WorkKey.PROMPT_RECURRENT,), (WorkKey.DECODE_RECURRENT,)
PRELUDE, CODA = (WorkKey.DECODE_PRELUDE,), (WorkKey.DECODE_CODA,)


@dataclass(frozen=True)
class Policy:
    queues: WorkQueues
    settings: StageSettings
    loops: int

    def refill(self) -> Iterator[Works]:
        """Before each loop, tokens that are done leave and their successors join."""
        yield from self._whole_chunks()
        for _ in range(self.loops):
            yield from self._refill()
            yield LOOP

    def no_refill(self) -> Iterator[Works]:
        """A cohort finishes its loops before any member goes on."""
        yield from self._whole_chunks()
        yield from (CODA, PRELUDE)
        while self.queues[Wait.GATE] or self.queues[WorkKey.DECODE_RECURRENT]:
            yield WAIT if self.queues[Wait.GATE] else LOOP

    def split_prefill(self) -> Iterator[Works]:
        """As in refill, but a prompt chunk lets the streams run after each of its loops."""
        for _ in range(self.loops):
            yield from self._refill()
            yield LOOP
            yield from self._chunk_loops(self.settings.max_prompt_batches)

    def mixed(self) -> Iterator[Works]:
        """As in split-prefill, but chunks and streams share a batch when both fit in it."""
        for _ in range(self.loops):
            yield from self._refill()
            yield from self._new_chunks()
            rows = len(self.queues[WorkKey.DECODE_RECURRENT]) + self.queues.draft_rows()
            fits = rows + self.queues.chunk_rows() <= self.settings.token_budget
            yield from [LOOP + CHUNK_LOOP] if fits else [LOOP, CHUNK_LOOP]
            yield from self._chunk_loops(self.settings.max_prompt_batches - 1)

    def _refill(self) -> Iterator[Works]:
        """If every token runs every loop, a newcomer waits once, and then all share each coda."""
        yield CODA
        if self.queues.early_exiting or not self.queues[WorkKey.DECODE_RECURRENT]:
            yield PRELUDE

    def _whole_chunks(self) -> Iterator[Works]:
        """A chunk takes one batch, unless its tokens have gates that must be read on the way."""
        for _ in range(self.settings.max_prompt_batches):
            yield CHUNK
            while self.queues.has_chunk_at_gate or self.queues[WorkKey.PROMPT_RECURRENT]:
                yield WAIT if self.queues.has_chunk_at_gate else CHUNK_LOOP

    def _chunk_loops(self, count: int) -> Iterator[Works]:
        for _ in range(count):
            yield from self._new_chunks()
            yield CHUNK_LOOP

    def _new_chunks(self) -> Iterator[Works]:
        """The runner has room for the states of one batch of chunks at a time."""
        while self.queues.has_chunk_at_gate:
            yield WAIT
        if not self.queues[WorkKey.PROMPT_RECURRENT]:
            yield CHUNK_PRELUDE


# Each policy's round, and the work with which it starts a chunk.
POLICIES: dict[str, tuple[Callable[[Policy], Iterator[Works]], WorkKey]] = {
    "refill": (Policy.refill, WorkKey.PROMPT_ATOMIC),
    "no-refill": (Policy.no_refill, WorkKey.PROMPT_ATOMIC),
    "split-prefill": (Policy.split_prefill, WorkKey.PROMPT_PRELUDE),
    "mixed": (Policy.mixed, WorkKey.PROMPT_PRELUDE),
}
