"""Parsing the answer, which is what follows a reply's thought, into text and calls."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from router.text.conversation import Tool, ToolOffer
from router.text.events import ArgumentsDelta, CallStart, Event, TextDelta, fold
from router.text.parsers.forms import ToolForm
from router.text.parsers.scanner import NOT_JSON, Parse, Scanner, decode_json

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass
class _CallFinder:
    """A call finder is a call writer that only notes which tools a text would call."""

    names: list[str]
    tools: Mapping[str, Tool]
    may_call: Callable[[str], bool]
    has_ended_turn: bool = False

    def start_call(self, name: str) -> None:
        self.names.append(name)

    def add_arguments(self, text: str) -> None:
        return

    def end_call(self) -> None:
        return


class AnswerParser:
    """An answer parser is the call writer that makes events, with the text around the calls."""

    def __init__(self, form: ToolForm, offer: ToolOffer, has_format: bool) -> None:
        forced = [replace(tool, is_strict=True) for tool in offer.callable if offer.must_call]
        self.tools: Mapping[str, Tool] = {tool.name: tool for tool in forced or offer.callable}
        self._listed = {each["function"]["name"] for each in offer.declarations}
        self._form, self._offer, self._has_format = form, offer, has_format
        starts = filter(None, (form.marker, *form.unmarked_starts))
        self.call_starts = tuple(starts) if self.tools else ()
        self.num_calls = 0
        self.has_ended_turn = False
        self.is_done = False  # it has read the one call that the request allows
        self._events: list[Event] = []
        self._held: list[str] = []  # framing, unless it turns out to belong to nothing
        self._space: list[str] = []  # white space, which is framing if a call comes next
        self._follows_call = False
        self._text_end = 0  # the scanner's position after the latest text
        self._tried_to = 0  # and after the latest trial
        self._scanner = Scanner(self._held.append)
        self._parse = self._read_answer()

    def push(self, text: str, is_last: bool, ends_turn: bool = False) -> list[Event]:
        """Return the events of more text. `ends_turn` says that the model stopped by itself."""
        if not self.tools:
            return [TextDelta(text)] if text else []
        self.has_ended_turn = ends_turn
        self._scanner.feed(text, is_last)
        next(self._parse, None)
        events, self._events = self._events, []
        return events

    def find_last_calls(self, text: str) -> int:
        """Return where the whole calls that end a text begin, or its length if there are none."""
        offer = replace(self._offer, may_call_several=True)
        parser = AnswerParser(self._form, offer, self._has_format)
        calls = fold(parser.push(text, is_last=True, ends_turn=True)).calls
        if calls and decode_json("".join(calls[len(calls) - 1].arguments)) is not NOT_JSON:
            return parser._text_end if parser._follows_call else len(text)
        return len(text)

    def may_call(self, name: str) -> bool:
        """Tell whether a name makes a call. An unlisted one does, so that the agent can answer it.

        A listed tool that `tool_choice` rules out does not, since the agent would run it.
        """
        is_unlisted = name not in self._listed and bool(_TOOL_NAME.fullmatch(name))
        return name in self.tools or (is_unlisted and bool(self.tools) and not self._has_format)

    def start_call(self, name: str) -> None:
        self._stop_if_one_is_enough()
        self._held.clear()
        self._space.clear()
        self._emit(CallStart(self.num_calls, self._form.new_id(), name))
        self.num_calls, self._follows_call = self.num_calls + 1, True

    def add_arguments(self, text: str) -> None:
        self._held.clear()
        if text:
            self._emit(ArgumentsDelta(self.num_calls - 1, text))

    def end_call(self) -> None:
        self._held.clear()

    def _stop_if_one_is_enough(self) -> None:
        self.is_done = self._offer.may_call_several is False and self.num_calls > 0

    def _read_answer(self) -> Parse[None]:
        scanner, form = self._scanner, self._form
        if form.marker:
            while (yield from self._find_call()):
                yield from form.read(scanner, self)
                self._release_held()
                self._stop_if_one_is_enough()
        else:
            yield from form.read(scanner, self)
            self._release_held()
        yield from scanner.send(self._add_text, scanner.skip_to())
        if self._space and not self._follows_call:
            self._emit(TextDelta("".join(self._space)))

    def _find_call(self) -> Parse[bool]:
        """Move to where the form reads a call. Text that fits a format holds none."""
        scanner, marker = self._scanner, self._form.marker
        if self._has_format and not self.num_calls:
            return (yield from scanner.accept(marker))
        while start := (
            yield from scanner.send(self._add_text, scanner.skip_to(*self.call_starts))
        ):
            if start == marker:
                return (yield from scanner.accept(marker))
            # No text is tried twice, which keeps the time linear.
            if scanner.position >= self._tried_to and (yield from self._is_unmarked_call()):
                return True
            yield from scanner.send(self._add_text, scanner.accept(start))
        return False

    def _is_unmarked_call(self) -> Parse[bool]:
        """Look ahead for a call that lacks its marker.

        It counts if tags close it, or if it calls listed tools and is the whole answer.
        """
        scanner, trial = self._scanner, _CallFinder([], self.tools, self.may_call)
        is_first = not (self._text_end or self.num_calls)

        def read() -> Parse[bool]:
            yield from self._form.read(scanner, trial)
            if not (is_first and trial.names and self.tools.keys() >= set(trial.names)):
                return False
            yield from scanner.skip()
            return not (yield from scanner.peek())

        is_whole_answer, text = yield from scanner.look_ahead(read())
        self._tried_to = scanner.position + len(text)
        # A grammar begins at the marker, so nothing has held this call to a strict tool's schema.
        is_strict = any(self.tools[name].is_strict for name in trial.names if name in self.tools)
        if is_strict or not trial.names:
            return False
        is_closed = text.rstrip().endswith(self._form.closing_tags)
        return is_closed or (is_whole_answer and decode_json(text) is not NOT_JSON)

    def _release_held(self) -> None:
        self._add_text("".join(self._held))
        self._held.clear()

    def _add_text(self, text: str) -> None:
        if visible := text.rstrip():
            self._emit(TextDelta("".join(self._space) + visible))
            self._space, self._follows_call, self._text_end = [], False, self._scanner.position
        if len(visible) < len(text):
            self._space.append(text[len(visible) :])

    def _emit(self, event: Event) -> None:
        if not self.is_done:
            self._events.append(event)
