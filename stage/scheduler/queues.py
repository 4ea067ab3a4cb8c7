"""The waiting queue that every request enters through, and the work queues of running ones."""

from bisect import bisect_left, insort
from operator import attrgetter

from stage.scheduler.sequence import Sequence, WorkKey

_sort_key = attrgetter("sort_key")


class WaitingQueue:
    """Sequences by (priority, arrival), with an index of those that already hold pages."""

    def __init__(self) -> None:
        self._all: list[Sequence] = []
        self._with_pages: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._all)

    def add(self, sequence: Sequence) -> None:
        insort(self._all, sequence, key=_sort_key)
        if sequence.page_table:
            insort(self._with_pages, sequence, key=_sort_key)

    def discard(self, sequence: Sequence) -> None:
        for queue in (self._all, self._with_pages):
            index = bisect_left(queue, sequence.sort_key, key=_sort_key)
            if index < len(queue) and queue[index] is sequence:
                del queue[index]

    def first(self) -> Sequence | None:
        return self._all[0] if self._all else None

    def front(self, count: int) -> list[Sequence]:
        return self._all[:count]

    def first_with_pages(self) -> Sequence | None:
        return self._with_pages[0] if self._with_pages else None


class WorkQueues(dict[WorkKey, dict[Sequence, None]]):
    """An ordered set for each kind of work. A sequence is in at most one."""

    def __init__(self) -> None:
        super().__init__({work: {} for work in WorkKey})
        self.running: dict[Sequence, None] = {}  # all that are active, in a queue or not
        self.early_exiting: set[Sequence] = set()  # streams whose tokens may leave the loop early
        self.awaiting_gate: set[Sequence] = set()  # until a gate says whether they loop again
        self.awaiting_page: dict[Sequence, None] = {}  # unable to grow by the next token
        # Sequences with a grammar and an unread token or draft, and whether a coda waits for it.
        self.awaiting_token: dict[Sequence, bool] = {}

    def move(self, sequence: Sequence, work: WorkKey | None) -> None:
        """Move a sequence to the back of one queue, or with None out of all queues."""
        if sequence.work is not None:
            del self[sequence.work][sequence]
        sequence.work = work
        if work is not None:
            self[work][sequence] = None

    def move_all(self, sequences: list[Sequence], work: WorkKey) -> None:
        for sequence in sequences:
            self.move(sequence, work)

    def move_to_coda(self, sequence: Sequence) -> None:
        """Queue a coda, or hold it back until the tokens that decide its masks are known."""
        if sequence in self.awaiting_token:
            self.awaiting_token[sequence] = True
            self.move(sequence, None)
        else:
            self.move(sequence, WorkKey.DECODE_CODA)

    def remove(self, sequence: Sequence) -> None:
        self.move(sequence, None)
        self.running.pop(sequence, None)
        self.early_exiting.discard(sequence)
        self.awaiting_gate.discard(sequence)
        self.awaiting_page.pop(sequence, None)
        self.awaiting_token.pop(sequence, None)

    @property
    def has_chunk_at_gate(self) -> bool:
        return any(sequence.chunk for sequence in self.awaiting_gate)

    def draft_rows(self) -> int:
        return sum(sequence.num_drafts for sequence in self[WorkKey.DECODE_RECURRENT])

    def chunk_rows(self) -> int:
        chunks = (sequence.chunk for sequence in self[WorkKey.PROMPT_RECURRENT])
        return sum(chunk.stop - chunk.start for chunk in chunks if chunk)
