"""Collecting a conversation's turns, so that it reads alike whichever API it came through."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Protocol, Self

from router.errors import refusal
from router.protocols.bodies.parts import Parts, Text, text_of
from router.protocols.bodies.schemas import Object
from router.protocols.bodies.tools import as_object
from router.text.conversation import ImagePart, Json, image_stand_in

_STATUS_PREFIXES = {
    **dict.fromkeys(["failed", "error"], "Error: "),
    **dict.fromkeys(["running", "in_progress"], "Still running: "),
    "incomplete": "Incomplete: ",
}


class ResultFields(Object):
    """These fields tell how a call went."""

    status: str = "completed"
    is_error: bool = False

    def _result_text(self, parts: Parts, turns: "Turns") -> str:
        prefix = _STATUS_PREFIXES.get("failed" if self.is_error else self.status, "")
        return prefix + turns.text_of(parts, is_from_tool=True)


class TurnSource(Protocol):
    def add_to(self, turns: "Turns") -> None: ...


class Turns:
    """Turns stay as the client cut them. The chat renderer joins them if its template needs it."""

    def __init__(self, system: Text | None = None, can_see: bool = False) -> None:
        self.images: list[ImagePart] = []
        self._can_see, self._place, self._images_before = can_see, "", 0
        self.messages: list[Json] = [{"role": "system", "content": system}] if system else []
        self._unanswered = OrderedDict[str, None]()  # the ids of the latest reply's calls
        self._num_calls = 0
        self._has_results = False  # since the latest reply

    def read(self, entries: Iterable[TurnSource], param: str) -> Self:
        """Add the entries of the body's field `param`."""
        for number, entry in enumerate(entries):
            self._place, self._images_before = f"{param}.{number}", len(self.images)
            try:
                entry.add_to(self)
            except ValueError as error:
                raise refusal(f"{self._place}: {error}") from None
        return self

    @property
    def last(self) -> Json:
        return self.messages[-1] if self.messages else {"role": None}

    def text_of(self, parts: Parts, is_from_tool: bool) -> str:
        """Read the parts of a user or a tool, who alone may show images."""
        add_image = self._add_image if self._can_see else None
        return text_of(parts, is_from_tool=is_from_tool, add_image=add_image)

    def add(self, role: str, parts: Parts) -> None:
        """Begin a turn. Agents put a tool's pictures into a user's turn that follows its result."""
        is_from_tool = role == "user" and self._has_results
        text = self.text_of(parts, is_from_tool) if role == "user" else text_of(parts)
        self.messages.append({"role": role, "content": text})
        if role == "assistant":
            self._unanswered.clear()
            self._has_results = False

    def add_text(self, text: str) -> None:
        self._extend_reply("content", text)

    def add_thought(self, text: str) -> None:
        """Add to a reply's thought, under both of the names that templates read."""
        self._extend_reply("reasoning", text)
        if text:
            self.last["reasoning_content"] = self.last["reasoning"]

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        """Add a call. An id that it lacks is made from its place, so the prefix stays cached."""
        reply, call_id = self._reply(), call_id or f"call_{self._num_calls}"
        function = {"name": name, "arguments": as_object(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        reply.setdefault("tool_calls", []).append(call)
        self._unanswered[call_id] = None
        self._num_calls += 1

    def add_result(self, call_id: str, text: str, name: str = "") -> None:
        """Add a result. With no id it answers the first open call, or else it is a user's turn."""
        self._has_results = True
        if call_id := call_id or next(iter(self._unanswered), ""):
            self._unanswered.pop(call_id, None)
            self.messages.append({"role": "tool", "content": text, "tool_call_id": call_id})
        else:
            source = f"The tool {name}" if name else "A tool"
            self.messages.append({"role": "user", "content": f"{source} reports:\n{text}"})

    def _add_image(self, source: str) -> str:
        number = len(self.images)
        place = f"{self._place}: image {number - self._images_before + 1}"
        self.images.append(ImagePart(source, place))
        return image_stand_in(number)

    def _reply(self) -> Json:
        if self.last["role"] != "assistant":
            self.add("assistant", [])
        return self.last

    def _extend_reply(self, key: str, text: str) -> None:
        reply = self._reply()
        if text:
            reply[key] = f"{reply[key]}\n{text}" if reply.get(key) else text
