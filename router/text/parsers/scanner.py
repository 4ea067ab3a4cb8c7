"""Reading text that arrives in pieces, as if it were all there.

A parser is a generator that yields whenever it needs more text. It never learns where the pieces
were cut, so every cutting gives the same result. No text is read more than a few times, so it
takes linear time.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

import msgspec

Result = TypeVar("Result")
Parse = Generator[None, None, Result]
Sink = Callable[[str], object]

NOT_JSON = object()
_SPACE = re.compile(r"[ \t\r\n]*")
_IN_STRING = re.compile(r'[^"\\]*')
_ESCAPABLE = '"\\/bfnrtu'
_CONTROL_ESCAPES = {code: msgspec.json.encode(chr(code)).decode()[1:-1] for code in range(32)}
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')


class Scanner:
    """All text that a scanner moves past goes to its `sink`, so none can be lost by accident."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.position = 0  # how many characters it has moved past
        self._text, self._at, self._has_all = "", 0, False
        self._logs: list[list[str]] = []  # the pieces that were fed during each look-ahead

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._at, self._has_all = self._text[self._at :] + text, 0, is_last
        for log in self._logs:
            log.append(text)

    @property
    def unscanned(self) -> str:
        return self._text[self._at :]

    def unread(self, text: str) -> None:
        """Move back before `text`, which must be what the scanner has just moved past."""
        self.position -= len(text)
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self.unscanned, 0

    def peek(self) -> Parse[str]:
        """Return the next character, or "" at the end."""
        while self._at == len(self._text) and not self._has_all:
            yield
        return self._text[self._at : self._at + 1]

    def accept(self, *literals: str, or_cut: bool = False) -> Parse[bool]:
        """Move past one of `literals` if it is next, or with `or_cut` if the text ends in it."""
        for literal in literals:
            while literal.startswith(found := self._text[self._at : self._at + len(literal)]):
                if found == literal or (self._has_all and or_cut):
                    self._advance(self._at + len(found))
                    return True
                if self._has_all:
                    break
                yield
        return False

    def skip(self, run: re.Pattern[str] = _SPACE) -> Parse[None]:
        """Move past a run of characters of one class, by default white space."""
        while (yield from self.peek()):
            match = run.match(self._text, self._at)
            assert match is not None
            self._advance(match.end())
            if self._at < len(self._text):
                return

    def skip_to(self, *markers: str) -> Parse[str]:
        """Move up to the first of these markers and return it, or to the end and return ""."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        beginnings = _beginnings(markers)
        longest = max(map(len, markers), default=0)
        while not (match := pattern.search(self._text, self._at)):
            if self._has_all:
                self._advance(len(self._text))
                return ""
            begun = beginnings.search(self._text, max(self._at, len(self._text) - longest))
            self._advance(begun.start() if begun else len(self._text))
            yield
        self._advance(match.start())
        return match[0]

    def skip_json(self, *, mends: bool = False) -> Parse[None]:
        """Move past a JSON string, object or array. A `<` outside its strings ends a broken one.

        With `mends`, the sink gets a string's line breaks and stray backslashes escaped.
        """
        depth = 0
        while (character := (yield from self.peek())) not in ("", "<"):
            self._advance(self._at + 1)
            if character == '"':
                yield from self._skip_string(mends)
            depth += (character in "{[") - (character in "}]")
            if depth <= 0:
                return
            yield from self.skip(_BETWEEN_STRINGS)

    def send(self, sink: Sink, parse: Parse[Result]) -> Parse[Result]:
        """Run a parser with another sink."""
        outer, self.sink = self.sink, sink
        result = yield from parse
        self.sink = outer
        return result

    def capture(self, parse: Parse[object]) -> Parse[str]:
        """Run a parser and return the text that it moved past, which the sink gets too."""
        parts: list[str] = []
        yield from self.send(parts.append, parse)
        self.sink(text := "".join(parts))
        return text

    def look_ahead(self, parse: Parse[Result]) -> Parse[tuple[Result, str]]:
        """Run a parser and move back. Return its result and the text that it had moved past."""
        text, at, position = self._text, self._at, self.position
        self._logs.append([])
        result = yield from self.send(lambda _: None, parse)
        if log := self._logs.pop():
            text, at = "".join([text[at:], *log]), 0
        passed = text[at : at + self.position - position]
        self._text, self._at, self.position = text, at, position
        return result, passed

    def _skip_string(self, mends: bool) -> Parse[None]:
        sink, escapes = self.sink, _CONTROL_ESCAPES if mends else {}
        while True:
            yield from self.send(lambda text: sink(text.translate(escapes)), self.skip(_IN_STRING))
            if not (yield from self.accept("\\")):
                break
            if (escaped := (yield from self.peek())) in _ESCAPABLE:
                yield from self.accept(escaped)
            elif mends:
                sink("\\")
        yield from self.accept('"')

    def _advance(self, to: int) -> None:
        if to > self._at:
            self.position += to - self._at
            self.sink(self._text[self._at : to])
            self._at = to


@cache
def _beginnings(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern for a text's end, where one of these markers has begun."""
    starts = (marker[:length] for marker in markers for length in range(1, len(marker)))
    return re.compile("|".join(rf"{re.escape(start)}\Z" for start in starts) or "(?!)")


def decode_json(text: str) -> Any:
    """Return the value of a JSON text, or `NOT_JSON`."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return NOT_JSON
