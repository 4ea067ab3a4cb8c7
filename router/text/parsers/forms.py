"""The interface of a form in which models write tool calls."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from router.text.conversation import Json, Tool
from router.text.parsers.scanner import Parse, Scanner


class CallWriter(Protocol):
    """A call writer receives the calls that a form reads.

    What the scanner moves past is held back. It is dropped as framing whenever a call is written
    to, and whatever is still held when `ToolForm.read` returns becomes text.
    """

    tools: Mapping[str, Tool]
    has_ended_turn: bool  # the model has ended its reply by itself, so no limit has cut it short

    def may_call(self, name: str, /) -> bool: ...

    def start_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...


class ToolForm(ABC):
    """Calls are written as: marker, opening, call, separator, call and so on, closing.

    A call is its head, its arguments and its tail.
    """

    name: str  # as `--tool-call-parser` takes it
    signature: str  # a regex for how a template writes a call to `probe`, without white space
    marker: str  # "" if calls have no marker, and can only begin the reply
    unmarked_starts: tuple[str, ...]  # how a call begins if its marker is left out
    closing_tags: tuple[str, ...] = ()  # those that show such a text to be a call
    head: str  # with `NAME` for the tool's name
    tail = opening = closing = ""
    separator: str | None  # None if the model's turns hold only one call

    @abstractmethod
    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        """Read what follows the marker, for as long as it fits this form."""

    def write(self, calls: list[Json]) -> str:
        """Write the functions of a turn's calls as the model should."""
        written = (
            self.head.replace("NAME", call["name"]) + self._arguments(call["arguments"]) + self.tail
            for call in calls
        )
        return self.marker + self.opening + (self.separator or "; ").join(written) + self.closing

    def new_id(self) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"

    def template_id(self, call_id: str) -> str:
        """Return a past call's id as this form's templates demand it."""
        return call_id

    def _arguments(self, arguments: Json) -> str:
        return json.dumps(arguments, ensure_ascii=False)
