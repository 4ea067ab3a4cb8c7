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
_NAME = re.compile(r"[^<>\n]*")


class Qwen3Xml(ToolForm):
    name = "qwen3_xml"
    signature = r"<function=probe>"
    marker, separator = TOOL_CALL, f"\n{TOOL_CALL}"
    head, tail = "\n<function=NAME>\n", f"{_END_FUNCTION}\n{END_TOOL_CALL}"

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        yield from scanner.skip()
        if not (yield from scanner.accept("<function=")):
            return
        if (name := (yield from _read_name(scanner))) not in calls.tools:
            return
        calls.start_call(name)
        calls.add_arguments("{")
        tool, separator = calls.tools[name], ""
        yield from scanner.skip()
        following = yield from _read_next_tag(scanner)
        while following == PARAMETER and (key := (yield from _read_name(scanner))):
            calls.add_arguments(f'{separator}"{_escape(key)}": ')
            following, separator = (yield from _read_value(scanner, calls, tool, key)), ", "
        if following == _END_FUNCTION:
            calls.add_arguments("}")
            yield from scanner.skip()
            yield from scanner.accept(END_TOOL_CALL, or_cut=True)
        if following == _END_FUNCTION or not (yield from scanner.peek()):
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
    """Read the start of a parameter or the end of the function, and return which it was."""
    for tag in (PARAMETER, _END_FUNCTION):
        if (yield from scanner.accept(tag)):
            return tag
    if not (yield from scanner.accept(PARAMETER, or_cut=True)):
        yield from scanner.accept(_END_FUNCTION, or_cut=True)
    return ""


def _read_value(scanner: Scanner, calls: CallWriter, tool: Tool, key: str) -> Parse[str]:
    """Write a value as JSON, and return the tag after it. A string streams, and others cannot."""
    schema = properties_of(root := tool.parameters).get(key)
    types = types_of(schema, root)
    is_json = tool.is_strict and not is_plain_text(schema, root)  # as its grammar has demanded
    yield from scanner.accept("\n")
    if types == {"string"} and not is_json:
        calls.add_arguments('"')
        following = yield from _read_text(scanner, lambda text: calls.add_arguments(_escape(text)))
        calls.add_arguments("" if following is None else '"')
        return following or ""
    parts: list[str] = []
    following = yield from _read_text(scanner, parts.append)
    text = "".join(parts)
    if following is None:
        calls.add_arguments(f'"{_escape(text)}' if "string" in types and not is_json else text)
    else:
        calls.add_arguments(text if is_json else _to_json(text, types))
    return following or ""


def _read_text(scanner: Scanner, sink: Sink) -> Parse[str | None]:
    """Read a value's text, and return the tag after it, or None if the reply ends inside it.

    A closing tag counts only if another tag or the end follows, so a value may hold one.
    """
    ends = f"\n{END_PARAMETER}", END_PARAMETER
    while end := (yield from scanner.send(sink, scanner.skip_to(*ends))):
        parts: list[str] = []
        yield from scanner.send(parts.append, scanner.accept(end))
        yield from scanner.send(parts.append, scanner.skip())
        following = yield from scanner.send(lambda _: None, _read_next_tag(scanner))
        if following or not (yield from scanner.peek()):
            return following
        sink("".join(parts))
    return None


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
