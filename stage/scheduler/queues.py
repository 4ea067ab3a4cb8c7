"""The work that active sequences are ready for."""

from stage.scheduler.sequence import Sequence, WorkKey


class WorkQueues(dict[WorkKey, dict[Sequence, None]]):
    """An ordered set for each kind of work. A sequence is in at most one."""

    def __init__(self) -> None:
        super().__init__({work: {} for work in WorkKey})
        self.running: dict[Sequence, None] = {}  # all that are active, in a queue or not
        self.early_exiting: set[Sequence] = set()  # streams whose tokens may leave the loop early
        self.awaiting_gate: set[Sequence] = (
            set()
        )  # in the loop, until a result says whether it stays
        self.awaiting_page: dict[Sequence, None] = {}  # with no page for the next token

    def move(self, sequence: Sequence, work: WorkKey | None) -> None:
        """To the back of one queue, or out of all."""
        if sequence.work is not None:
            del self[sequence.work][sequence]
        sequence.work = work
        if work is not None:
            self[work][sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.move(sequence, None)
        self.running.pop(sequence, None)
        self.early_exiting.discard(sequence)
        self.awaiting_gate.discard(sequence)
        self.awaiting_page.pop(sequence, None)

    def chunk_rows(self) -> int:
        chunks = (sequence.chunk for sequence in self[WorkKey.PROMPT_RECURRENT])
        return sum(chunk.stop - chunk.start for chunk in chunks if chunk)
