"""The interface of a form in which models write tool calls."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from router.text.conversation import Json, Tool
from router.text.parsers.frames import fill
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

    A call is its head, its arguments and its tail. The head and the tail are frames.
    """

    name: str  # as `--tool-call-parser` takes it
    signature = ""  # a regex for a template's call to `probe`, if `write` does not give its text
    marker: str  # "" if calls have no marker, and can only begin the reply
    unmarked_starts: tuple[str, ...] = ()  # how a call begins if its marker is left out
    closing_tags: tuple[str, ...] = ()  # those that show such a text to be a call
    head: str
    tail = opening = closing = ""
    separator: str | None  # None if the model's turns hold only one call
    stop_tokens: tuple[str, ...] = ()  # that end a turn, besides the template's own

    @abstractmethod
    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        """Read what follows the marker, for as long as it fits this form."""

    def write(self, calls: list[Json]) -> str:
        """Write the functions of a turn's calls as the model should."""
        written = (
            fill(self.head, NAME=call["name"], INDEX=index)
            + self._arguments(call["arguments"])
            + self.tail
            for index, call in enumerate(calls)
        )
        separator = "; " if self.separator is None else self.separator
        return self.marker + self.opening + separator.join(written) + self.closing

    def match(self, prompt: str, call: Json) -> int:
        """Return 2 if a prompt has a call just as this form writes it, 1 if nearly, or else 0."""
        written = self.write([call])
        pattern = self.signature or re.escape("".join(written.split()))
        return 2 if written in prompt else int(bool(re.search(pattern, "".join(prompt.split()))))

    def put_text_before_call(self, prompt: str, text: str) -> str:
        """Put a text where the model wrote it, in a prompt that ends inside a call's head."""
        before, marker, head = prompt.rpartition(self.marker)
        return before + text + marker + head

    def new_id(self) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"

    def template_id(self, call_id: str, name: str, index: int) -> str:
        """Return the id of a chat's `index`th call as this form's templates demand it."""
        return call_id

    def _arguments(self, arguments: Json) -> str:
        return json.dumps(arguments, ensure_ascii=False)
