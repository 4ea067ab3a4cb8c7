"""OpenAI's custom tools, which take raw text. The model sees a function of one string."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, Self

from pydantic import model_validator

from router.protocols.bodies.json_text import parse_json
from router.protocols.bodies.schemas import Object
from router.protocols.bodies.tools import Function, ToolName, as_object
from router.text.conversation import Json
from router.text.events import ArgumentsDelta, CallStart, Event

_PARAMETER = "input"
_HEAD = re.compile(rf'\s*\{{\s*"{_PARAMETER}"\s*:\s*"')
_MAX_HEAD = 256
_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = rf"\\u[dD][89abAB]{_HEX}{{2}}", rf"\\u[dD][c-fC-F]{_HEX}{{2}}"
_UNFINISHED_ESCAPE = re.compile(rf"(?:{_HIGH})?(?:\\(?:u{_HEX}{{0,3}})?)?")
_PIECE = re.compile(rf'[^"\\]+|{_HIGH}{_LOW}|\\u{_HEX}{{4}}|\\.|"', re.DOTALL)


class InputGrammar(Object):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Object):
    """A chat nests the grammar's fields, and a response does not."""

    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if self.type == "grammar" and self.grammar is None and self.definition is None:
            raise ValueError("a grammar needs a definition")
        return self

    def schema_fields(self) -> Json:
        """Return what the input's JSON schema says of this format."""
        given = self.grammar or self
        if self.type == "text":
            return {"description": "The tool's input, as raw text."}
        if given.syntax == "regex":
            return {"description": "The tool's input.", "pattern": f"^(?:{given.definition})$"}
        return {"description": f"Raw text that fits this Lark grammar:\n{given.definition}"}


class Custom(Object):
    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat(type="text")

    def as_function(self) -> Function:
        properties = {_PARAMETER: {"type": "string"} | self.format.schema_fields()}
        schema = {"type": "object", "properties": properties, "required": [_PARAMETER]}
        return Function(name=self.name, description=self.description, parameters=schema)


def as_arguments(raw_input: str) -> Json:
    return {_PARAMETER: raw_input}


class InputDecoder:
    """An input decoder turns a call's arguments into its raw input, piece by piece."""

    def __init__(self) -> None:
        self._state: Literal["before", "inside", "after", "other"] = "before"
        self._held: list[str] = []

    def push(self, text: str) -> str:
        self._held.append(text)
        if self._state in ("after", "other"):
            return ""
        text = "".join(self._held)
        if self._state == "inside":
            return self._decode(text, 0)
        if head := _HEAD.match(text):
            self._state = "inside"
            return self._decode(text, head.end())
        if len(text) > _MAX_HEAD:
            self._state = "other"
        return ""

    def flush(self) -> str:
        """Return the input of arguments that began otherwise: their one string, or all of them."""
        if self._state in ("inside", "after"):
            return ""
        text = "".join(self._held)
        arguments = as_object(text, may_be_cut=True)
        match [arguments[_PARAMETER]] if _PARAMETER in arguments else [*arguments.values()]:
            case [str(raw_input)]:
                return raw_input
            case []:
                return ""
        return text

    def _decode(self, text: str, start: int) -> str:
        pieces = []
        while not _UNFINISHED_ESCAPE.fullmatch(text, start) and (
            piece := _PIECE.match(text, start)
        ):
            if piece[0] == '"':
                self._state = "after"
                break
            pieces.append(_unescape(piece[0]) if piece[0][0] == "\\" else piece[0])
            start = piece.end()
        self._held = [text[start:]]
        return "".join(pieces)


def _unescape(escape: str) -> str:
    try:
        return str(parse_json(f'"{escape}"'))
    except ValueError:
        return escape


class CustomCalls:
    """This rewrites one choice's events, so that a custom call's arguments are its raw input."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._number = names, 0
        self._decoder: InputDecoder | None = None

    def rewrite(self, events: Sequence[Event], is_last: bool) -> Iterator[Event]:
        for event in events:
            if self._decoder and isinstance(event, ArgumentsDelta):
                yield from self._input(self._decoder.push(event.text))
                continue
            yield from self._end_call()
            if isinstance(event, CallStart) and event.name in self._names:
                self._decoder, self._number = InputDecoder(), event.number
            yield event
        if is_last:
            yield from self._end_call()

    def _end_call(self) -> Iterator[Event]:
        if decoder := self._decoder:
            self._decoder = None
            yield from self._input(decoder.flush())

    def _input(self, text: str) -> Iterator[Event]:
        if text:
            yield ArgumentsDelta(self._number, text)
