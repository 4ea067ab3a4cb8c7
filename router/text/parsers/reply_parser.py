"""Parsing a whole reply: a thought, if there is one, and then text and calls."""

from dataclasses import replace
from enum import StrEnum

from router.text.conversation import ToolOffer
from router.text.events import ArgumentsDelta, CallStart, Event, ReasoningDelta, TextDelta
from router.text.markers import THINK_TAGS, ThoughtMarkers
from router.text.parsers.forms import ToolForm
from router.text.parsers.json_calls import Hermes, Llama3Json, Mistral, MistralArgs
from router.text.parsers.scanner import Parse, Scanner
from router.text.parsers.xml_calls import Qwen3Xml

FORMS = Hermes(), Qwen3Xml(), Mistral(), MistralArgs(), Llama3Json()


class Thought(StrEnum):
    """Whether a reply begins with reasoning."""

    NONE = "none"
    OPTIONAL = "optional"  # if it begins with the marker
    OPEN = "open"  # the prompt has written the marker


class ReplyParser:
    """A reply parser turns one choice's text into events. Only framing is left out of them.

    Framing is the markers, the line breaks beside a thought's, and white space beside a call.
    """

    def __init__(
        self,
        thought: Thought,
        form: ToolForm,
        offer: ToolOffer,
        has_format: bool = False,
        markers: ThoughtMarkers = THINK_TAGS,
    ) -> None:
        forced = [replace(tool, is_strict=True) for tool in offer.callable if offer.must_call]
        self.tools = {tool.name: tool for tool in forced or offer.callable}
        self._has_format, self._markers = has_format, markers
        self.num_calls = 0
        self.is_thinking = thought is Thought.OPEN
        self.is_done = False  # it has read the one call that the request allows
        self._form, self._may_call_several = form, offer.may_call_several
        self._events: list[Event] = []
        self._held: list[str] = []  # framing, unless it turns out to belong to nothing
        self._space: list[str] = []  # white space, which is framing if a call comes next
        self._follows_call = False
        self._scanner = Scanner(self._held.append)
        self._parse = self._read_reply(thought)

    def push(self, text: str, is_last: bool) -> list[Event]:
        self._scanner.feed(text, is_last)
        next(self._parse, None)
        events, self._events = self._events, []
        return events

    def start_call(self, name: str) -> None:
        self._stop_if_one_is_enough()
        self._held.clear()
        self._space.clear()
        self._emit(CallStart(self.num_calls, self._form.new_id(), name))
        self.num_calls, self._follows_call = self.num_calls + 1, True

    def add_arguments(self, text: str) -> None:
        if text:
            self._emit(ArgumentsDelta(self.num_calls - 1, text))

    def end_call(self) -> None:
        self._held.clear()

    def _stop_if_one_is_enough(self) -> None:
        self.is_done = self._may_call_several is False and self.num_calls > 0

    def _read_reply(self, thought: Thought) -> Parse[None]:
        scanner = self._scanner
        if thought is Thought.OPTIONAL:
            yield from scanner.skip()
            self.is_thinking = yield from scanner.accept(self._markers.opening)
        if self.is_thinking:
            yield from self._read_thought()
        if self.tools:
            yield from self._read_calls()
        self._release_held()
        yield from scanner.send(self._add_text, scanner.skip_to())
        if self._space and not self._follows_call:
            self._emit(TextDelta("".join(self._space)))

    def _read_thought(self) -> Parse[None]:
        scanner = self._scanner
        yield from scanner.accept("\n")
        ends = scanner.skip_to(f"\n{self._markers.closing}", self._markers.closing)
        end = yield from scanner.send(lambda text: self._emit(ReasoningDelta(text)), ends)
        yield from scanner.accept(end)
        self.is_thinking = not end
        for _ in range(2):
            yield from scanner.accept("\n")
        self._held.clear()

    def _read_calls(self) -> Parse[None]:
        scanner, form = self._scanner, self._form
        if not form.marker:
            yield from form.read(scanner, self)
            return
        self._release_held()
        while (yield from self._find_marker()):
            yield from form.read(scanner, self)
            self._release_held()
            self._stop_if_one_is_enough()

    def _find_marker(self) -> Parse[bool]:
        """Move past the next marker. Text that fits a format holds no calls, whatever it says."""
        scanner, marker = self._scanner, self._form.marker
        if self.num_calls or not self._has_format:
            yield from scanner.send(self._add_text, scanner.skip_to(marker))
        return (yield from scanner.accept(marker))

    def _release_held(self) -> None:
        self._add_text("".join(self._held))
        self._held.clear()

    def _add_text(self, text: str) -> None:
        if visible := text.rstrip() if self.tools else text:
            self._emit(TextDelta("".join(self._space) + visible))
            self._space, self._follows_call = [], False
        if len(visible) < len(text):
            self._space.append(text[len(visible) :])

    def _emit(self, event: Event) -> None:
        if not self.is_done:
            self._events.append(event)
