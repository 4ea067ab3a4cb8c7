"""Cutting known tokens into chunks, and a chunk into the spans of each loop."""

from itertools import groupby

from stage.scheduler.batch import NO_LOOPS, Span
from stage.scheduler.sequence import Chunk, Sequence


def cut(sequence: Sequence, most: int, offset: int, loops: int) -> Chunk:
    """A prompt runs every loop. An output is replayed at the depth that it had the first time."""
    start, prompt_len = sequence.num_computed, sequence.prompt_len
    if start < prompt_len:
        stop = min(prompt_len, start + most)
        return Chunk(start, stop, offset, ((start, stop, loops),))
    stop = min(sequence.prefill_len, start + most)
    runs = []
    # The loops run on one output are recorded as the depth of the next.
    for depth, group in groupby(
        range(start, stop), lambda at: sequence.depths[at - prompt_len + 1]
    ):
        positions = list(group)
        runs.append((positions[0], positions[-1] + 1, depth))
    return Chunk(start, stop, offset, tuple(runs))


def whole(sequence: Sequence, chunk: Chunk) -> Span:
    return Span(sequence, chunk.start, chunk.stop, sequence.depth, chunk.offset)


def in_loop(sequence: Sequence, chunk: Chunk) -> list[Span]:
    """The tokens that run the next loop. Those that then leave fill in the KV that others read."""
    depth, spans = sequence.depth, []
    for start, stop, loops in chunk.runs:
        if depth < loops:
            skipped = skipped_loops(sequence, loops) if depth + 1 == loops else NO_LOOPS
            spans.append(
                Span(sequence, start, stop, depth, chunk.offset + start - chunk.start, skipped)
            )
    return spans


def skipped_loops(sequence: Sequence, depth: int) -> range:
    """Those after `depth` that a later token of the same request may still run."""
    return range(depth, sequence.request.params.max_loops or 0)
