"""The forms of tool calls with a tag for each parameter. A schema gives each value's type."""

# ruff: noqa: RUF001

import ast
import json

import msgspec

from router.text.conversation import Json, Tool
from router.text.json_schema import is_plain_text, properties_of, type_of, types_of
from router.text.markers import END_TOOL_CALL, TOOL_CALL
from router.text.parsers.forms import CallWriter, ToolForm
from router.text.parsers.frames import fill, read_frame
from router.text.parsers.scanner import NOT_JSON, Parse, Scanner, Sink, decode_json


class TaggedForm(ToolForm):
    """In these forms each argument is: key tag, value, value end. The tags follow from those."""

    key_tag: str  # a frame
    value_end: str  # if it begins with a line break, values have one on each side
    quotes = ""  # any of which may stand around a name that ends its tag, or none

    def __init__(self) -> None:
        name = '"NAME"' if self.quotes else "NAME"
        self._head, key_tag = self.head.replace(name, "NAME"), self.key_tag.replace(name, "NAME")
        self.function = self._head.partition("NAME")[0].strip()  # "" if a bare name begins a call
        self.parameter = key_tag.partition("NAME")[0]
        self._rest_of_key_tag = key_tag.removeprefix(self.parameter)
        self.end_parameter = self.value_end.strip()
        self.closing_tags = tuple((self.tail + self.closing).split())
        self.end_function, *self.outer_ends = self.closing_tags
        self.next_tags = self.parameter, *self.closing_tags
        self.unmarked_starts = (self.function,) if self.function else ()
        self.call_starts = self.marker, *self.unmarked_starts

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        while (yield from self._read_call(scanner, calls)) and self.closing:
            pass

    def _read_call(self, scanner: Scanner, calls: CallWriter) -> Parse[bool]:
        """Read a call, and return whether another may follow it inside the same marker."""
        head = yield from read_frame(scanner, self._head)
        if not (head and calls.may_call(name := self._unquoted(head["NAME"].rstrip()))):
            return False
        following: str | None = yield from self.read_next_tag(scanner)
        if not (following or self.function):  # only a tag shows a bare name to be whole
            return False
        calls.start_call(name)
        calls.add_arguments("{")
        tool, separator = calls.tools.get(name) or Tool(name, {}, False, ""), ""
        parameters = _Parameters(self, scanner, calls, tool)
        while following == self.parameter:
            key, is_text = yield from self.read_key(scanner)
            if key is None:
                return False
            if not (yield from scanner.peek()):  # the reply ends
                calls.add_arguments(f'{separator}"{_escape(key)}')
                return False
            calls.add_arguments(f'{separator}"{_escape(key)}": ')
            following, separator = (yield from parameters.read_value(key, is_text)), ", "
        is_closed = following in self.closing_tags or (yield from self.is_at_next_call(scanner))
        if following == "" and not is_closed:
            is_closed = not (yield from scanner.peek()) and calls.has_ended_turn
        if is_closed:
            calls.add_arguments("}")
        is_last = following in self.outer_ends
        if following == self.end_function and self.outer_ends:
            yield from scanner.skip()
            is_last = yield from scanner.accept(*self.outer_ends, or_cut=True)
        if is_closed or not (yield from scanner.peek()):
            calls.end_call()
        return is_closed and not is_last

    def read_key(self, scanner: Scanner) -> Parse[tuple[str | None, bool]]:
        """Read the rest of a key tag. Return its key, if any, and whether it announces a string."""
        fields = (yield from read_frame(scanner, self._rest_of_key_tag, or_cut=True)) or {}
        key = fields.get("NAME")
        return self._unquoted(key) if key else None, fields.get("IS_TEXT") == "true"

    def read_next_tag(self, scanner: Scanner) -> Parse[str]:
        """Read the start of a parameter or the end of the call, and return which it was."""
        yield from scanner.skip()
        for tag in self.next_tags:
            if (yield from scanner.accept(tag)):
                return tag
        yield from scanner.accept(*self.next_tags, or_cut=True)
        return ""

    def is_at_next_call(self, scanner: Scanner) -> Parse[bool]:
        """Tell whether another call begins here, which ends one that has left closing tags out."""
        is_at_call, _ = yield from scanner.look_ahead(scanner.accept(*self.call_starts))
        return is_at_call

    def _unquoted(self, name: str) -> str:
        return name[1:].removesuffix(name[0]) if name.startswith(tuple(self.quotes)) else name

    def _arguments(self, arguments: Json) -> str:
        return "".join(
            fill(self.key_tag, NAME=key, IS_TEXT=json.dumps(isinstance(value, str)))
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + self.value_end
            for key, value in arguments.items()
        )


class Qwen3Xml(TaggedForm):
    name = "qwen3_xml"
    signature = r"<function=probe>"
    marker, separator = TOOL_CALL, f"\n{TOOL_CALL}"
    head, tail = "\n<function=NAME>\n", f"</function>\n{END_TOOL_CALL}"
    key_tag, value_end = "<parameter=NAME>\n", "\n</parameter>\n"


class Glm45(TaggedForm):
    name = "glm45"
    marker, separator = TOOL_CALL, f"\n{TOOL_CALL}"
    head, tail = "NAME\n", END_TOOL_CALL
    key_tag, value_end = "<arg_key>NAME</arg_key>\n<arg_value>", "</arg_value>\n"
    stop_tokens = "<|user|>", "<|observation|>"


class Glm47(Glm45):
    name, separator, head = "glm47", TOOL_CALL, "NAME"
    key_tag, value_end = "<arg_key>NAME</arg_key><arg_value>", "</arg_value>"


class MiniMaxM2(TaggedForm):
    name = "minimax_m2"
    marker, separator, closing = "<minimax:tool_call>", "", "\n</minimax:tool_call>"
    head, tail = '\n<invoke name="NAME">\n', "</invoke>"
    key_tag, value_end = '<parameter name="NAME">', "</parameter>\n"
    quotes = "\"'"


class DeepSeekV32(TaggedForm):
    name = "deepseek_v32"
    marker, separator, closing = "<｜DSML｜function_calls>", "", "\n</｜DSML｜function_calls>"
    head, tail = '\n<｜DSML｜invoke name="NAME">\n', "</｜DSML｜invoke>"
    key_tag = '<｜DSML｜parameter name="NAME" string="IS_TEXT">'
    value_end = "</｜DSML｜parameter>\n"


class _Parameters:
    """This class reads the values of one call."""

    def __init__(self, form: TaggedForm, scanner: Scanner, calls: CallWriter, tool: Tool) -> None:
        self._form, self._scanner, self._add, self._tool = form, scanner, calls.add_arguments, tool
        self._properties = properties_of(tool.parameters)
        self._given: set[str] = set()
        self._next_closing = 0  # the position of a value's end that a look-ahead has found
        # A strict tool's grammar leaves no tag out, so there any other tag is part of a value.
        tags = () if tool.is_strict else form.next_tags
        padded = form.value_end.rstrip(), *(f"\n{tag}" for tag in tags)
        self._ends = *padded, form.end_parameter, *tags

    def read_value(self, key: str, is_text: bool) -> Parse[str | None]:
        """Write a value as JSON, and return what `_read_text` does. Only a string can stream."""
        self._given.add(key)
        schema, root = self._properties.get(key), self._tool.parameters
        types = types_of(schema, root)
        if is_text and not self._tool.is_strict and (not types or "string" in types):
            types = {"string"}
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
        scanner, form = self._scanner, self._form
        is_inline = "\n" not in form.value_end
        if form.value_end.startswith("\n"):
            is_inline = not (yield from scanner.accept("\n"))
        while end := (yield from scanner.send(sink, scanner.skip_to(*self._ends))):
            yield from scanner.send(lambda _: None, scanner.accept(end))
            is_end, _ = yield from scanner.look_ahead(self._ends_value(end, is_inline))
            if not is_end:
                sink(end)
                continue
            if (tag := end.lstrip()) != form.end_parameter:
                scanner.unread(tag)
            return (yield from form.read_next_tag(scanner))
        return None

    def _ends_value(self, end: str, is_inline: bool) -> Parse[bool]:
        scanner, form, tag = self._scanner, self._form, end.lstrip()
        if tag == form.parameter:
            key, _ = yield from form.read_key(scanner)
            is_known = key in self._properties if self._properties else bool(key)
            return is_known and key not in self._given and (is_inline or end != tag)
        yield from scanner.skip()
        if tag == form.end_parameter:
            following = yield from form.read_next_tag(scanner)
            if following not in form.outer_ends and (
                following or not (yield from form.is_at_next_call(scanner))
            ):
                return bool(following) or not (yield from scanner.peek())
        elif not (yield from scanner.accept(*form.outer_ends, *form.call_starts, or_cut=True)):
            return False
        # The call seems to end with a tag left out, unless the value's own closing tag is to come.
        if scanner.position <= self._next_closing:
            return False
        if (yield from scanner.skip_to(form.parameter, form.end_parameter)) == form.end_parameter:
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
