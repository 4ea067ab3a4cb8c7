"""The batches that the scheduler hands to the runner, and their results."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from stage.api import Frame, Token
from stage.cache.page_tables import TableUpdate
from stage.scheduler.exits import ExitRule
from stage.scheduler.sequence import Chunk, Sequence, SequenceView, WorkKey

NO_LOOPS = range(0)


class Operation(Enum):
    """A part of the model."""

    ENCODE = auto()  # a step of the tower, which is its span's depth, on tokens of a frame
    PRELUDE = auto()
    RECURRENT = auto()
    CODA = auto()


class CodaPurpose(Enum):
    """The reason why a coda runs."""

    CHUNK = auto()  # to complete known tokens, and to score them if that was asked for
    DRAFT = auto()  # to guess the next token from a shallow state
    OUTPUT = auto()  # to sample the token that follows each row


@dataclass(slots=True)  # not frozen, since one is made for every row of every pass
class Span:
    """Tokens `start` to `stop` of one sequence, which have been through `depth` loops.

    The sequence keeps its slot and pages for as long as the span is in flight.
    """

    sequence: SequenceView
    start: int
    stop: int
    depth: int
    offset: int | None = None  # for part of a chunk: where its states are in the chunk buffer
    skipped: range = NO_LOOPS  # loops that it skips: their KV is copied from the loop before them
    gate: ExitRule | None = None  # the rule that waits for this loop's exit gate
    # In a loop: the block of its recurrent state, and the blocks for those after its last rows.
    blocks: tuple[int, ...] = ()


def chunk_span(sequence: Sequence, chunk: Chunk) -> Span:
    return Span(sequence.view, chunk.start, chunk.stop, sequence.depth, chunk.offset)


def chunk_loop_spans(sequence: Sequence, chunk: Chunk) -> Iterator[Span]:
    """Yield the runs of a chunk that take part in its next loop.

    A run that may leave after it has its KV copied at once. If it goes on, it overwrites the copy.
    """
    depth = sequence.depth
    for start, stop, rule in chunk.runs:
        if depth < rule.latest:
            skipped = sequence.skipped_loops(depth + 1) if depth + 1 >= rule.earliest else NO_LOOPS
            gate = rule if rule.needs_gate(depth + 1) else None
            offset = chunk.offset + start - chunk.start
            yield Span(sequence.view, start, stop, depth, offset, skipped, gate)


class FramePiece(NamedTuple):
    """What a pass of the tower needs besides its span, whose tokens count within the frame."""

    frame: Frame
    pixels: bytes  # all of the frame's, in RGB; only the first step has them
    cost: float  # in rows of the language model


@dataclass(frozen=True, slots=True)
class Pass:
    """One operation on ragged spans, each at its own depth."""

    operation: Operation
    spans: list[Span]
    purpose: CodaPurpose | None = None
    piece: FramePiece | None = None


@dataclass(frozen=True, slots=True)
class Batch:
    """Passes that the device runs in order, without waiting for the host."""

    works: tuple[WorkKey, ...]
    passes: list[Pass]
    sequences: set[SequenceView]
    table_updates: dict[int, list[TableUpdate]]  # by slot, to be written before the first pass


@dataclass(frozen=True, slots=True)
class PassResult:
    """The result of one pass. A token is None where the logits were not finite."""

    gates: list[float] = field(default_factory=list)  # for each span that asked for one
    tokens: list[list[Token | None]] = field(default_factory=list)  # for each span of a coda
