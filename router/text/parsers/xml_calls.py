"""The form of tool calls that has a tag for each parameter. A schema gives each value's type."""

import ast
import json
import re

import msgspec

from router.text.conversation import Json, Tool
from router.text.json_schema import is_plain_text, properties_of, type_of, types_of
from router.text.markers import END_TOOL_CALL, TOOL_CALL
from router.text.parsers.forms import CallWriter, ToolForm
from router.text.parsers.scanner import NOT_JSON, Parse, Scanner, Sink, decode_json

PARAMETER, END_PARAMETER, _END_FUNCTION = "<parameter=", "</parameter>", "</function>"
_FUNCTION = "<function="
_NEXT_TAGS = PARAMETER, _END_FUNCTION, END_TOOL_CALL
_AFTER_CALL = END_TOOL_CALL, TOOL_CALL, _FUNCTION  # what may follow a call's closing tag
_NAME = re.compile(r"[^<>\n]*")


class Qwen3Xml(ToolForm):
    name = "qwen3_xml"
    signature = r"<function=probe>"
    marker, separator = TOOL_CALL, f"\n{TOOL_CALL}"
    unmarked_starts, closing_tags = (_FUNCTION,), (_END_FUNCTION, END_TOOL_CALL)
    head, tail = "\n<function=NAME>\n", f"{_END_FUNCTION}\n{END_TOOL_CALL}"

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        yield from scanner.skip()
        if not (yield from scanner.accept(_FUNCTION)):
            return
        if not calls.may_call(name := (yield from _read_name(scanner))):
            return
        calls.start_call(name)
        calls.add_arguments("{")
        tool, separator = calls.tools.get(name) or Tool(name, {}, False, ""), ""
        parameters = _Parameters(scanner, calls, tool)
        yield from scanner.skip()
        following: str | None = yield from _read_next_tag(scanner)
        while following == PARAMETER and (key := (yield from _read_name(scanner))):
            calls.add_arguments(f'{separator}"{_escape(key)}": ')
            following, separator = (yield from parameters.read_value(key)), ", "
        is_closed = following in self.closing_tags or (yield from _is_at_next_call(scanner))
        if following == "" and not is_closed:
            is_closed = not (yield from scanner.peek()) and calls.has_ended_turn
        if is_closed:
            calls.add_arguments("}")
        if following == _END_FUNCTION:
            yield from scanner.skip()
            yield from scanner.accept(END_TOOL_CALL, or_cut=True)
        if is_closed or not (yield from scanner.peek()):
            calls.end_call()

    def _arguments(self, arguments: Json) -> str:
        return "".join(
            f"{PARAMETER}{key}>\n"
            f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            f"\n{END_PARAMETER}\n"
            for key, value in arguments.items()
        )


def _read_name(scanner: Scanner) -> Parse[str]:
    """Read the rest of a tag, and return its name, or "" if it is broken."""
    name = yield from scanner.capture(scanner.skip(_NAME))
    return name if (yield from scanner.accept(">")) else ""


def _read_next_tag(scanner: Scanner) -> Parse[str]:
    """Read the start of a parameter or the end of the call, and return which it was."""
    for tag in _NEXT_TAGS:
        if (yield from scanner.accept(tag)):
            return tag
    yield from scanner.accept(*_NEXT_TAGS, or_cut=True)
    return ""


def _is_at_next_call(scanner: Scanner) -> Parse[bool]:
    """Tell whether another call begins here, which ends one that has left its closing tags out."""
    is_at_call, _ = yield from scanner.look_ahead(scanner.accept(TOOL_CALL, _FUNCTION))
    return is_at_call


class _Parameters:
    """This class reads the values of one call."""

    def __init__(self, scanner: Scanner, calls: CallWriter, tool: Tool) -> None:
        self._scanner, self._add, self._tool = scanner, calls.add_arguments, tool
        self._properties = properties_of(tool.parameters)
        self._given: set[str] = set()
        self._next_closing = 0  # the position of a `</parameter>` that a look-ahead has found
        # A strict tool's grammar leaves no tag out, so there any other tag is part of a value.
        tags = END_PARAMETER, *(() if tool.is_strict else _NEXT_TAGS)
        self._ends = *(f"\n{tag}" for tag in tags), *tags

    def read_value(self, key: str) -> Parse[str | None]:
        """Write a value as JSON, and return what `_read_text` does. Only a string can stream."""
        self._given.add(key)
        schema, root = self._properties.get(key), self._tool.parameters
        types = types_of(schema, root)
        is_json = self._tool.is_strict and not is_plain_text(schema, root)  # as its grammar demands
        if types == {"string"} and not is_json:
            self._add('"')
            following = yield from self._read_text(lambda text: self._add(_escape(text)))
            self._add("" if following is None else '"')
            return following
        parts: list[str] = []
        following = yield from self._read_text(parts.append)
        text = "".join(parts)
        if following is None:
            self._add(f'"{_escape(text)}' if "string" in types and not is_json else text)
        else:
            self._add(text if is_json else _to_json(text, types))
        return following

    def _read_text(self, sink: Sink) -> Parse[str | None]:
        """Read a value's text, and return the tag after it, or None if the reply ends inside it.

        A tag ends the value only if what follows it fits, so a value may hold any one of them.
        """
        scanner = self._scanner
        is_inline = not (yield from scanner.accept("\n"))
        while end := (yield from scanner.send(sink, scanner.skip_to(*self._ends))):
            yield from scanner.send(lambda _: None, scanner.accept(end))
            is_end, _ = yield from scanner.look_ahead(self._ends_value(end, is_inline))
            if not is_end:
                sink(end)
                continue
            if (tag := end.lstrip()) != END_PARAMETER:
                scanner.unread(tag)
            yield from scanner.skip()
            return (yield from _read_next_tag(scanner))
        return None

    def _ends_value(self, end: str, is_inline: bool) -> Parse[bool]:
        scanner, tag = self._scanner, end.lstrip()
        if tag == PARAMETER:
            key = yield from _read_name(scanner)
            is_known = key in self._properties if self._properties else bool(key)
            return is_known and key not in self._given and (is_inline or end != tag)
        yield from scanner.skip()
        if tag == END_PARAMETER:
            following = yield from _read_next_tag(scanner)
            if following != END_TOOL_CALL and (
                following or not (yield from _is_at_next_call(scanner))
            ):
                return bool(following) or not (yield from scanner.peek())
        elif not (yield from scanner.accept(*_AFTER_CALL, or_cut=True)):
            return False
        # The call seems to end with a tag left out, unless the value's own closing tag is to come.
        if scanner.position <= self._next_closing:
            return False
        if (yield from scanner.skip_to(PARAMETER, END_PARAMETER)) == END_PARAMETER:
            self._next_closing = scanner.position
            return False
        return True


def _to_json(text: str, types: set[str]) -> str:
    """Return a value of one of `types` (or of any, if there are none), or else the whole text."""
    encoded = text.strip()
    if decode_json(encoded) is NOT_JSON and types:
        encoded = _from_python(encoded)
    value = decode_json(encoded)
    is_other = value is not NOT_JSON and not isinstance(value, str)
    if is_other and (not types or type_of(value) & types):
        return encoded
    return f'"{_escape(text)}"'


def _from_python(text: str) -> str:
    """Convert `True`, `None` or `['a']` to JSON. Some templates teach models to write these."""
    try:
        return msgspec.json.encode(ast.literal_eval(text)).decode()
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return text


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
