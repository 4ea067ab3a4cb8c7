"""Splitting a thought from the start of a reply."""

from collections.abc import Callable, Sequence
from enum import StrEnum

from router.text.markers import ThoughtMarkers
from router.text.parsers.scanner import Parse, Scanner


class Thought(StrEnum):
    """Whether a reply begins with reasoning."""

    NONE = "none"
    OPTIONAL = "optional"  # if it begins with the marker
    OPEN = "open"  # the prompt has written the marker


class ThoughtSplitter:
    """A thought splitter divides text into reasoning and the answer, and drops the framing.

    A model may end its reply with calls and forget to close its thought first. So from any of
    `call_starts` on, reasoning is held back until the thought or the reply ends. In the second
    case, `find_calls` returns where in that text the final calls begin.
    """

    def __init__(
        self,
        thought: Thought,
        markers: ThoughtMarkers,
        call_starts: Sequence[str],
        find_calls: Callable[[str], int],
    ) -> None:
        self.is_thinking = thought is Thought.OPEN
        self.is_over = thought is Thought.NONE  # all further text belongs to the answer
        self._markers, self._call_starts, self._find_calls = markers, call_starts, find_calls
        self._is_cut = False
        self._reasoning: list[str] = []
        self._scanner = Scanner(lambda _: None)
        self._parse = self._read()

    def push(self, text: str, is_last: bool, is_cut: bool = False) -> tuple[str, str]:
        """Return new reasoning and new text of the answer. `is_cut` says that a limit ended it."""
        if self.is_over:
            return "", text
        self._is_cut = is_cut
        self._scanner.feed(text, is_last)
        next(self._parse, None)
        reasoning = "".join(self._reasoning)
        self._reasoning.clear()
        return reasoning, self._scanner.unscanned if self.is_over else ""

    def _read(self) -> Parse[None]:
        scanner = self._scanner
        if not self.is_thinking:
            space = yield from scanner.capture(scanner.skip())
            self.is_thinking = yield from scanner.accept(self._markers.opening)
            scanner.unread("" if self.is_thinking else space)
        if self.is_thinking:
            yield from self._read_thought()
        self.is_over = True

    def _read_thought(self) -> Parse[None]:
        scanner, ends = self._scanner, (f"\n{self._markers.closing}", self._markers.closing)
        yield from scanner.accept("\n")
        until = scanner.skip_to(*ends, *self._call_starts)
        if (end := (yield from scanner.send(self._reasoning.append, until))) in self._call_starts:
            parts: list[str] = []
            end = yield from scanner.send(parts.append, scanner.skip_to(*ends))
            held = "".join(parts)
            length = len(held) if end or self._is_cut else self._find_calls(held)
            self._reasoning.append(held[:length])
            scanner.unread(held[length:])
        if end:
            yield from scanner.accept(end)
            self.is_thinking = False
            for _ in range(2):
                yield from scanner.accept("\n")
