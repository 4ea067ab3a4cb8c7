"""The events that a reply's text is parsed into. Every API only translates these."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct


class ReasoningDelta(NamedTuple):
    text: str


class TextDelta(Struct, frozen=True, gc=False):  # made for every token, and faster than a tuple
    text: str


class CallStart(NamedTuple):
    number: int  # among the reply's calls
    id: str
    name: str


class ArgumentsDelta(NamedTuple):
    """A part of the JSON text of the latest call's arguments."""

    number: int
    text: str


Event = ReasoningDelta | TextDelta | CallStart | ArgumentsDelta


@dataclass
class ParsedCall:
    start: CallStart | None = None  # None if it began before these events
    arguments: list[str] = field(default_factory=list)


class Fold(NamedTuple):
    reasoning: str
    text: str
    calls: dict[int, ParsedCall]  # by number


def fold(events: Iterable[Event]) -> Fold:
    """Join events: those of one token for a chunk, or all of them for a whole reply."""
    reasoning, text, calls = list[str](), list[str](), dict[int, ParsedCall]()
    for event in events:
        match event:
            case TextDelta():
                text.append(event.text)
            case ReasoningDelta():
                reasoning.append(event.text)
            case CallStart():
                calls[event.number] = ParsedCall(event)
            case ArgumentsDelta():
                calls.setdefault(event.number, ParsedCall()).arguments.append(event.text)
    return Fold("".join(reasoning), "".join(text), calls)
