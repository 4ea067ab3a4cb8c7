"""Frames, which are the fixed texts around the parts of a call.

A frame may have fields: `NAME` for the name of a tool or a parameter, `INDEX` for a call's number,
and `IS_TEXT` for whether a value is a string. One frame serves to write, to read and to force.
"""

import re
from functools import cache

from router.text.parsers.scanner import Parse, Scanner

FIELD = re.compile("(NAME|INDEX|IS_TEXT)")


def fill(frame: str, **fields: object) -> str:
    return FIELD.sub(lambda field: str(fields[field[0]]), frame)


def field_ends(frame: str, field: str = "NAME") -> str:
    """Return the characters that a field cannot hold, since they end it."""
    return "<>\n" + frame.partition(field)[2].lstrip()[:1]


def read_frame(
    scanner: Scanner, frame: str, *, or_cut: bool = False
) -> Parse[dict[str, str] | None]:
    """Move past a frame, however it is spaced. Return its fields, or None if it is not there."""
    fields = {}
    for word, run in _words(frame):
        if run:
            fields[word] = yield from scanner.capture(scanner.skip(run))
            continue
        yield from scanner.skip()
        if not (yield from scanner.accept(word, or_cut=or_cut)):
            return None
    return fields


@cache
def _words(frame: str) -> list[tuple[str, re.Pattern[str] | None]]:
    """Cut a frame into its tags, words and fields. A field comes with the pattern of its text."""
    runs = {
        field: re.compile(f"[^{re.escape(field_ends(frame, field))}]*")
        for field in FIELD.findall(frame)
    }
    return [(word, runs.get(word)) for word in FIELD.sub(r" \1 ", frame).replace("<", " <").split()]
