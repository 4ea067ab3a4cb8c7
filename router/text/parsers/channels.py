"""Splitting a reply in OpenAI's Harmony format, which is a row of messages on named channels."""

import re
from collections.abc import Callable

from router.text.markers import CHANNEL, CONSTRAIN, END, MESSAGE, START
from router.text.parsers.json_calls import Harmony
from router.text.parsers.scanner import Parse, Scanner

_RECIPIENT = " to="
_WORDS = re.compile(r"[\w .:/=-]*")


class ChannelSplitter:
    """A channel splitter does a thought splitter's work for Harmony, and drops the headers.

    The `analysis` channel is reasoning, if it is to be split off. A JSON object for a recipient
    that may be called is a call, whose header is passed on as the `Harmony` form reads it.
    """

    is_over = False  # a thought may follow any message

    def __init__(
        self, splits_reasoning: bool, has_format: bool, may_call: Callable[[str], bool]
    ) -> None:
        self.is_thinking, self._may_call = False, may_call
        self._splits_reasoning, self._has_format = splits_reasoning, has_format
        self._is_cut = False
        self._new: dict[bool, str] = {}  # by `is_thinking`, for the kinds that have had any text
        self._gap = ""  # what goes between the message before and this one's text
        self._scanner = Scanner(self._add)
        self._parse = self._read()

    def push(self, text: str, is_last: bool, is_cut: bool = False) -> tuple[str, str]:
        """Return new reasoning and new text of the answer. `is_cut` says that a limit ended it."""
        self._is_cut = is_cut
        self._scanner.feed(text, is_last)
        next(self._parse, None)
        new, self._new = self._new, dict.fromkeys(self._new, "")
        return new.get(True, ""), new.get(False, "")

    def _add(self, text: str) -> None:
        if text:
            self._new[self.is_thinking] = self._new.get(self.is_thinking, "") + self._gap + text
            self._gap = ""

    def _read(self) -> Parse[None]:
        scanner = self._scanner
        while True:
            parts: list[str] = []
            is_header = yield from scanner.send(parts.append, _skip_header(scanner))
            text = "".join(parts)
            if is_header:
                yield from self._begin_message(text)
            elif (yield from scanner.peek()) or not (self._is_cut or text.rstrip() == END):
                self._add(text)  # it only mentions a marker
            if not (yield from scanner.skip_to(END, START, CHANNEL)):
                return

    def _begin_message(self, header: str) -> Parse[None]:
        """Begin a message, and move past JSON in it, whose strings may hold any marker."""
        scanner, is_final = self._scanner, f"{CHANNEL}final" in header
        found = None if is_final else re.search(f"{_RECIPIENT}([^ <]+)", header)
        recipient, is_call = found[1] if found else "", False
        if recipient and self._may_call(re.sub(Harmony.affixes, "", recipient)):
            is_call, _ = yield from scanner.look_ahead(_skip_to_object(scanner))
        is_thought = f"{CHANNEL}analysis" in header and not is_call
        self.is_thinking = is_thought and self._splits_reasoning
        self._gap = "\n" * (self.is_thinking in self._new)
        if is_call:
            self._add(Harmony.marker + Harmony.head.replace(Harmony.address, recipient))
            yield from scanner.skip()
            yield from scanner.skip_json()
        elif is_final and self._has_format:
            yield from scanner.skip_to()


def _skip_to_object(scanner: Scanner) -> Parse[bool]:
    """Move past white space, and tell whether a JSON object follows."""
    yield from scanner.skip()
    return (yield from scanner.peek()) == "{"


def _skip_header(scanner: Scanner) -> Parse[bool]:
    """Move past as much as may be one message's end and the next one's header. Tell if it is."""
    if (yield from scanner.accept(END)):
        yield from scanner.skip()
    while (yield from scanner.accept(START, CHANNEL, CONSTRAIN, _RECIPIENT)):
        yield from scanner.skip(_WORDS)
    return (yield from scanner.accept(MESSAGE))
