"""The forms of tool calls whose arguments are a JSON object."""

# ruff: noqa: RUF001

import hashlib
import re
import uuid
from typing import Any

from router.text.markers import (
    ARGS,
    COMMENTARY,
    CONSTRAIN,
    END,
    END_TOOL_CALL,
    MESSAGE,
    NEXT_MESSAGE,
    PYTHON_TAG,
    TOOL_CALL,
    TOOL_CALLS,
)
from router.text.parsers.forms import CallWriter, ToolForm
from router.text.parsers.frames import fill, read_frame
from router.text.parsers.scanner import NOT_JSON, Parse, Scanner, decode_json

_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = ("id", "type")
_INDENTS = "", " ", "\n", "\n  ", "\n    ", "\n\t"
_OBJECT_STARTS = tuple(f'{{{indent}"{key}"' for indent in _INDENTS for key in ("name", "arguments"))
_NAME = re.compile(r"[\w.:/-]*")


class Hermes(ToolForm):
    name = "hermes"
    signature = r'<tool_call>\{"(name|arguments)":'
    marker, separator = TOOL_CALL, f"\n{TOOL_CALL}"
    unmarked_starts, closing_tags = _OBJECT_STARTS, (END_TOOL_CALL,)
    head, tail = '\n{"name": "NAME", "arguments": ', f"}}\n{END_TOOL_CALL}"

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        if (yield from _read_call(scanner, calls, needs_arguments=False)):
            calls.end_call()
            yield from scanner.skip()
            if (yield from scanner.accept(END_TOOL_CALL, or_cut=True)):
                calls.end_call()


class Llama3Json(ToolForm):
    name = "llama3_json"
    signature = r'\{"name":"probe","parameters":\{"key":"value"'
    marker, separator = "", None
    unmarked_starts = PYTHON_TAG, *_OBJECT_STARTS
    head, tail = '{"name": "NAME", "parameters": ', "}"

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        yield from scanner.skip()
        yield from scanner.accept(PYTHON_TAG)
        while (yield from _read_call(scanner, calls, needs_arguments=True)):
            calls.end_call()
            yield from scanner.skip()
            yield from scanner.accept(";")


class MistralJson(ToolForm):
    """Mistral's models write a list of calls. This also reads the form of `MistralArgs`."""

    name = "mistral"
    signature = r"\[TOOL_CALLS\]\["
    marker, opening, separator, closing = TOOL_CALLS, "[", ", ", "]"
    unmarked_starts = tuple(f"[{start}" for start in _OBJECT_STARTS)
    head, tail = '{"name": "NAME", "arguments": ', "}"

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        yield from scanner.skip()
        if not (yield from scanner.accept("[")):
            yield from self._read_named(scanner, calls)
            return
        while (yield from _read_call(scanner, calls, needs_arguments=False)):
            yield from scanner.skip()
            is_last = yield from scanner.accept("]", or_cut=True)
            if is_last or (yield from scanner.accept(",")):
                calls.end_call()
            if is_last:
                return

    def new_id(self) -> str:
        return uuid.uuid4().hex[:9]

    def template_id(self, call_id: str, name: str, index: int) -> str:
        is_valid = re.fullmatch(r"[A-Za-z0-9]{9}", call_id)
        return call_id if is_valid else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def _read_named(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        name = yield from scanner.capture(scanner.skip(_NAME))
        yield from scanner.accept(ARGS)
        if calls.may_call(name) and (yield from scanner.peek()) == "{":
            calls.start_call(name)
            yield from scanner.send(calls.add_arguments, scanner.skip_json(mends=True))
            calls.end_call()


class MistralArgs(MistralJson):
    """Mistral's newer models write the marker before each call, and no object around it."""

    signature = r"\[TOOL_CALLS\]probe"
    opening, separator, closing = "", TOOL_CALLS, ""
    head, tail = f"NAME{ARGS}", ""


class FramedJson(ToolForm):
    """In these forms the head names the tool, and the arguments are the only JSON."""

    address = "NAME"  # the part of the head that names the tool
    affixes = ""  # a regex for the rest of an address, which a model may leave out

    def __init__(self) -> None:
        if self.closing:
            self.unmarked_starts = (self.head.partition(self.address)[0],)
            self.closing_tags = self.tail, self.closing

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[None]:
        while head := (yield from read_frame(scanner, self.head.replace(self.address, "NAME"))):
            name = re.sub(self.affixes, "", head["NAME"].strip())
            yield from scanner.skip()
            if not (calls.may_call(name) and (yield from scanner.peek()) == "{"):
                return
            calls.start_call(name)
            yield from scanner.send(calls.add_arguments, scanner.skip_json(mends=True))
            for frame in self.tail, self.closing:
                if is_there := (yield from read_frame(scanner, frame, or_cut=True)) is not None:
                    calls.end_call()
            if is_there:
                return


class DeepSeekV31(FramedJson):
    name = "deepseek_v31"
    marker, separator, closing = "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"
    head, tail = "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeekV3(DeepSeekV31):
    name, separator = "deepseek_v3", "\n"
    head = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n"
    tail = "\n```<｜tool▁call▁end｜>"


class KimiK2(FramedJson):
    """Kimi's templates write a past call's id as its address."""

    name = "kimi_k2"
    signature = r"<\|tool_calls_section_begin\|><\|tool_call_begin\|>"
    marker, separator, closing = "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"
    address, affixes = "functions.NAME:INDEX", r"^functions\.|:\d+$"
    head, tail = f"<|tool_call_begin|>{address}<|tool_call_argument_begin|>", "<|tool_call_end|>"

    def template_id(self, call_id: str, name: str, index: int) -> str:
        return fill(self.address, NAME=name, INDEX=index)


class Harmony(FramedJson):
    """A call of gpt-oss is a message to a tool. `ChannelSplitter` gives its header this form."""

    name = "openai"
    signature = r"to=functions\.probe<\|"
    marker = separator = f"{COMMENTARY} to="
    address, affixes = "functions.NAME", r"^functions\."
    head = f"{address} {CONSTRAIN}json{MESSAGE}"
    stop_tokens = "<|call|>", "<|return|>"

    def put_text_before_call(self, prompt: str, text: str) -> str:
        before, start, head = prompt.rpartition(NEXT_MESSAGE)
        return f"{before}{start}{COMMENTARY}{MESSAGE}{text}{END}{start}{head}"


def _read_call(scanner: Scanner, calls: CallWriter, needs_arguments: bool) -> Parse[bool]:
    """Read an object with a tool's name and arguments, and return whether it was a call.

    The arguments stream if they follow the name, as they nearly always do.
    """
    fields: dict[str, Any] = {}
    while key := (yield from _read_key(scanner, "," if fields else "{")):
        key = "arguments" if key in _ARGUMENT_KEYS else key
        if key in fields or key not in ("name", "arguments", *_IGNORED_KEYS):
            return False
        if key == "arguments" and "name" in fields and (yield from scanner.peek()) == "{":
            calls.start_call(fields["name"])
            yield from scanner.send(calls.add_arguments, scanner.skip_json(mends=True))
            return (yield from _read_rest(scanner))
        fields[key] = text = yield from scanner.capture(scanner.skip_json())
        if (value := decode_json(text)) is NOT_JSON:
            return False
        if isinstance(value, str):  # arguments may come as JSON text in a string
            fields[key] = value
        if key == "name" and not (isinstance(value, str) and calls.may_call(value)):
            return False
    arguments = fields.get("arguments", "" if needs_arguments else "{}")
    is_call = key is None and "name" in fields and isinstance(decode_json(arguments), dict)
    if not (is_call and (yield from scanner.accept("}"))):
        return False
    calls.start_call(fields["name"])
    calls.add_arguments(arguments)
    return True


def _read_rest(scanner: Scanner) -> Parse[bool]:
    """Read what follows a call's arguments in its object. Return False if that is not framing."""
    while (key := (yield from _read_key(scanner, ","))) in _IGNORED_KEYS:
        yield from scanner.skip_json()
    if key is None:
        yield from scanner.accept("}")
    return key is None


def _read_key(scanner: Scanner, before: str) -> Parse[str | None]:
    """Read up to a member's value. Return None if no member follows, or "" if it is broken."""
    yield from scanner.skip()
    if not (yield from scanner.accept(before)):
        return None
    yield from scanner.skip()
    if (yield from scanner.peek()) != '"':
        return ""
    key = yield from scanner.capture(scanner.skip_json())
    yield from scanner.skip()
    has_colon = yield from scanner.accept(":")
    yield from scanner.skip()
    return key[1:-1] if has_colon else ""
