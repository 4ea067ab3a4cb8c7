"""Builds what frames add to the arguments of programs, on the host."""

from collections.abc import Iterator

import numpy as np

from stage.api import Frame, frames_between
from stage.devices.base import NO_ATTENTION, Call, Column
from stage.runner.programs import Programs
from stage.scheduler.batch import Span
from stage.scheduler.sequence import rope_shift

_NO_PIXELS = np.zeros(0, np.uint8)


def frame_of(span: Span) -> Frame | None:
    """Return the frame with which a span begins. A chunk never reaches into another."""
    media = span.sequence.request.media
    return next((media[at] for at in frames_between(media, span.start, span.stop)), None)


def encode(programs: Programs, frame: Frame, pixels: bytes, step: int, tokens: range) -> Call:
    """Build the call that takes these tokens of a frame through a step of the tower."""
    room = programs.buffers.frame_room
    assert room is not None
    config, patches = room.tower.config, _NO_PIXELS
    merge, side, each = config.merge, config.patch, config.token_patches
    ys, xs = divmod(np.array(tokens), frame.width)
    within = np.indices((merge, merge)).reshape(2, -1).T
    places = (np.stack([ys, xs], axis=1)[:, None] * merge + within).reshape(-1, 2)
    if not step:
        shape = frame.height * merge, side, frame.width * merge, side, 3
        image = np.frombuffer(pixels, np.uint8).reshape(shape).transpose(0, 2, 4, 1, 3)
        patches = np.ascontiguousarray(image[places[:, 0], places[:, 1]])
    span = np.array(
        [[tokens.start * each, tokens.stop * each, 0, 0, frame.length * each]], np.int32
    )
    attn_metadata = room.tower.kernels.build_attn_metadata(room.kv, span, len(places), False)
    sizes = {"height": frame.height * merge, "width": frame.width * merge}
    options = {"step": step, "first": tokens.start, **sizes}
    return Call(programs.encode, attn_metadata, [places, patches], options)


def placements(programs: Programs, spans: list[Span]) -> Iterator[Call]:
    """Yield the call that gives the rows of a loop their frame's embeddings, if any have one."""
    row = 0
    for span in spans:
        if span.offset is not None and (frame := frame_of(span)):
            indices = programs.buffers.state_indices([span])[: frame.stop - span.start]
            options = {"first": span.start - frame.start, "row": row}
            yield Call(programs.place_frame, NO_ATTENTION, [np.array(indices)], options)
        row += span.stop - span.start


def positions(spans: list[Span], rows: int) -> Column:
    """Return each row's time, row and column, by which its pairs turn. For text they are equal."""
    times, frames = list[int](), list[tuple[int, range, Frame]]()
    for span in spans:
        start, stop, shift = span.start, span.stop, span.sequence.rope_shift
        if span.offset is not None and (media := span.sequence.request.media):
            shift = rope_shift(frame for frame in media if frame.stop <= start)
            if frame := frame_of(span):
                tokens = range(start - frame.start, min(stop, frame.stop) - frame.start)
                frames.append((len(times), tokens, frame))
                times += [frame.start + shift] * len(tokens)
                start, shift = start + len(tokens), shift + rope_shift([frame])
        times += range(start + shift, stop + shift)
    axes = np.array(times + [0] * (rows - len(times)), np.int64)[:, None].repeat(3, axis=1)
    for row, tokens, frame in frames:
        axes[row : row + len(tokens), 1:] += np.stack(divmod(np.array(tokens), frame.width), axis=1)
    return axes
