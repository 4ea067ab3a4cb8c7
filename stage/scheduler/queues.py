"""The waiting queue that every request enters through, and the queues of those that run."""

from bisect import bisect_left, insort
from collections.abc import Callable
from operator import attrgetter

from stage.scheduler.sequence import Sequence, Wait, WorkKey

_sort_key = attrgetter("sort_key")


class WorkQueues(dict[WorkKey | Wait, dict[Sequence, None]]):
    """An ordered set for each state. Every unfinished sequence is in exactly one."""

    def __init__(self, chunk_work: WorkKey, grow: Callable[[Sequence, int], bool]) -> None:
        super().__init__({state: {} for state in (*WorkKey, *Wait)})
        self.chunk_work = chunk_work  # with which the policy starts a chunk
        self.waiting: list[Sequence] = []  # those blocked on admission, by priority and arrival
        self.running: dict[Sequence, None] = {}  # those that have been admitted, blocked or not
        self.early_exiting: set[Sequence] = set()  # of those, the ones that may leave a loop early
        self._grow = grow
        self._ready = [self[work] for work in WorkKey]

    @property
    def has_work(self) -> bool:
        return any(self._ready)

    @property
    def has_chunk_at_gate(self) -> bool:
        return any(sequence.chunk for sequence in self[Wait.GATE])

    def start(self, sequence: Sequence, may_exit_early: bool) -> None:
        self._leave_waiting(sequence)
        self.running[sequence] = None
        if may_exit_early:
            self.early_exiting.add(sequence)
        self.advance(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Move a running sequence to the back of the queue that its progress calls for."""
        state = sequence.next_state()
        if state is WorkKey.DECODE_PRELUDE:
            state = state if self._grow(sequence, sequence.num_computed + 1) else Wait.PAGE
        elif state is WorkKey.PROMPT_PRELUDE:
            state = self.chunk_work if self._grow(sequence, sequence.least_stop) else Wait.PAGE
        self.move(sequence, state)

    def move(self, sequence: Sequence, state: WorkKey | Wait) -> None:
        assert sequence.state is not None
        del self[sequence.state][sequence]
        sequence.state = state
        self[state][sequence] = None

    def stop(self, sequence: Sequence, wait: Wait | None) -> None:
        """Block a sequence on something that comes before running, or with None finish it."""
        self._leave_waiting(sequence)
        self.running.pop(sequence, None)
        self.early_exiting.discard(sequence)
        if sequence.state is not None:
            del self[sequence.state][sequence]
        sequence.state = wait
        if wait is not None:
            self[wait][sequence] = None
        if wait is Wait.ADMISSION:
            insort(self.waiting, sequence, key=_sort_key)

    def put_first(self, sequence: Sequence) -> None:
        """Move a waiting sequence ahead of the others of its priority."""
        self._leave_waiting(sequence)
        sequence.goes_first = True
        insort(self.waiting, sequence, key=_sort_key)

    def draft_rows(self) -> int:
        return sum(sequence.num_drafts for sequence in self[WorkKey.DECODE_RECURRENT])

    def chunk_rows(self) -> int:
        chunks = (sequence.chunk for sequence in self[WorkKey.PROMPT_RECURRENT])
        return sum(chunk.stop - chunk.start for chunk in chunks if chunk)

    def _leave_waiting(self, sequence: Sequence) -> None:
        if sequence.state is Wait.ADMISSION:
            del self.waiting[bisect_left(self.waiting, sequence.sort_key, key=_sort_key)]
