"""Admission, batching and the release of slots and pages."""

from stage.api import Leg
from stage.cache.allocator import Allocator
from stage.cache.layout import pages_for
from stage.scheduler.batch import Batch, Operation, Span
from stage.scheduler.policy import POLICIES
from stage.scheduler.sequence import RequestStatus, Sequence, WorkKey
from stage.scheduler.waiting import WaitingQueue
from stage.settings import StageSettings


class Scheduler:
    """A sequence reserves all the pages that it will ever need, so whatever runs can finish."""

    def __init__(self, settings: StageSettings, pages: int, loops: int) -> None:
        self.pages = Allocator(pages)
        self.slots = Allocator(settings.max_num_seqs)
        self.waiting = WaitingQueue()
        self.queues: dict[WorkKey, dict[Sequence, None]] = {work: {} for work in WorkKey}
        self._policy = POLICIES[settings.policy](loops)
        self._token_budget = settings.max_num_batched_tokens
        self._loops = loops
        self._operations = {
            WorkKey.PROMPT_ATOMIC: (Operation.PRELUDE, *[Operation.RECURRENT] * loops),
            WorkKey.DECODE_PRELUDE: (Operation.PRELUDE,),
            WorkKey.DECODE_RECURRENT: (Operation.RECURRENT,),
            WorkKey.DECODE_CODA: (Operation.CODA,),
        }

    def enqueue(self, sequence: Sequence) -> None:
        sequence.status = RequestStatus.WAITING
        self.waiting.add(sequence)

    def enqueue_received(self, sequence: Sequence) -> None:
        """Queue an import as if its prompt had just been computed here."""
        sequence.computed, sequence.depth = sequence.prompt_len, self._loops
        self.enqueue(sequence)

    def admit(self) -> list[Sequence]:
        """Let sequences in, in order, and return the imports that now have pages to read into."""
        receiving = []
        while (sequence := self.waiting.first()) and self._has_room(sequence):
            sequence.pages += self.pages.take(_pages_lacking(sequence))
            if _must_receive(sequence):
                self.waiting.discard(sequence)
                sequence.status = RequestStatus.RECEIVING
                receiving.append(sequence)
            else:
                self._activate(sequence)
        # The head may be waiting for the very pages that a finished import behind it holds.
        while self.slots.free and (sequence := self.waiting.first_with_pages()):
            self._activate(sequence)
        return receiving

    def schedule(self) -> Batch | None:
        """Take the next batch, and count all of its progress that needs no result."""
        work = self._policy.choose(self.queues)
        if work is None:
            return None
        spans, budget = [], self._token_budget
        for sequence in self.queues[work]:
            spans.append(_next_span(sequence, budget))
            budget -= len(spans[-1])
            if not budget:
                break
        for span in spans:
            span.sequence.tickets += 1
            self._advance(span)
        return Batch(work, self._operations[work], tuple(spans))

    def finish(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        self._set_work(sequence, None)
        sequence.status = RequestStatus.FINISHED
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """Free whatever the sequence is done with and neither the device nor a lease can touch."""
        if sequence.tickets or sequence.status is RequestStatus.ACTIVE:
            return
        if sequence.slot is not None:
            self.slots.give_back([sequence.slot])
            sequence.slot = None
        if sequence.status is RequestStatus.FINISHED and sequence.lease is None:
            self.pages.give_back(sequence.pages)
            sequence.pages = []

    def _has_room(self, sequence: Sequence) -> bool:
        has_slot = _must_receive(sequence) or self.slots.free > 0
        return has_slot and _pages_lacking(sequence) <= self.pages.free

    def _activate(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        (sequence.slot,) = self.slots.take(1)
        sequence.status = RequestStatus.ACTIVE
        in_prompt = sequence.computed < sequence.prompt_len
        self._set_work(sequence, WorkKey.PROMPT_ATOMIC if in_prompt else WorkKey.DECODE_CODA)

    def _advance(self, span: Span) -> None:
        sequence = span.sequence
        match sequence.work:
            case WorkKey.PROMPT_ATOMIC if span.stop < sequence.prompt_len:
                sequence.computed = span.stop  # it keeps its place at the head of the queue
            case WorkKey.PROMPT_ATOMIC:
                self._leave_loop(span, self._loops)
            case WorkKey.DECODE_PRELUDE:
                self._set_work(sequence, WorkKey.DECODE_RECURRENT)
            case WorkKey.DECODE_RECURRENT if span.depth + 1 < self._loops:
                sequence.depth += 1
                self._set_work(sequence, WorkKey.DECODE_RECURRENT)
            case WorkKey.DECODE_RECURRENT:
                self._leave_loop(span, span.depth + 1)
            case WorkKey.DECODE_CODA:
                # The next token starts before this one is known. A stop token ends it at collect.
                sequence.depth = 0
                goes_on = sequence.computed < sequence.final_len
                self._set_work(sequence, WorkKey.DECODE_PRELUDE if goes_on else None)

    def _leave_loop(self, span: Span, depth: int) -> None:
        sequence = span.sequence
        sequence.computed, sequence.depth = span.stop, depth
        if sequence.request.leg is Leg.EXPORT:
            self._set_work(sequence, None)
            sequence.status = RequestStatus.TRANSFERRING
        else:
            self._set_work(sequence, WorkKey.DECODE_CODA)

    def _set_work(self, sequence: Sequence, work: WorkKey | None) -> None:
        """Move the sequence to the back of one work queue, or out of all."""
        if sequence.work is not None:
            del self.queues[sequence.work][sequence]
        sequence.work = work
        if work is not None:
            self.queues[work][sequence] = None


def _pages_lacking(sequence: Sequence) -> int:
    return pages_for(sequence.final_len) - len(sequence.pages)


def _must_receive(sequence: Sequence) -> bool:
    return sequence.request.leg is Leg.IMPORT and not sequence.computed


def _next_span(sequence: Sequence, budget: int) -> Span:
    assert sequence.slot is not None
    start, stop = sequence.computed, sequence.computed + 1
    if sequence.work is WorkKey.PROMPT_ATOMIC:
        stop = min(sequence.prompt_len, start + budget)
    elif sequence.work is WorkKey.DECODE_CODA:
        start, stop = start - 1, start
    return Span(sequence, sequence.slot, start, stop, sequence.depth)
