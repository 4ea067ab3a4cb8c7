"""What the scheduler hands to the runner."""

from dataclasses import dataclass
from enum import Enum, auto

from stage.scheduler.sequence import Sequence, WorkKey


class Operation(Enum):
    """A part of the model."""

    PRELUDE = auto()
    RECURRENT = auto()
    CODA = auto()


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens `start` to `stop` of one sequence, which have been through `depth` loops.

    The sequence keeps its slot and pages for as long as the span is in flight.
    """

    sequence: Sequence
    slot: int
    start: int
    stop: int
    depth: int

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, slots=True)
class Batch:
    """Ragged spans that go through `operations` together, each at its own depth."""

    work: WorkKey
    operations: tuple[Operation, ...]
    spans: tuple[Span, ...]
