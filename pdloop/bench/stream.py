"""Reading one streamed completion: when its tokens came, and whether it ended well. No I/O."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from pdloop.bench.result import Failure


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


class _Chunk(NamedTuple):
    time: float
    has_text: bool


_decode = msgspec.json.Decoder(_Event).decode


class StreamError(Exception):
    def __init__(self, cause: str, detail: str = "") -> None:
        self.failure = Failure(cause, detail)


class Stream:
    def __init__(self) -> None:
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self._chunks: list[_Chunk] = []
        self._is_finished = False
        self._rest = b""

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:].strip(), now)
            elif line.startswith(b"error:"):  # older llama.cpp
                raise StreamError("error event", error_message(line[6:]))

    def close(self, now: float) -> None:
        self.feed(b"\n", now)
        if not self._is_finished:
            raise StreamError("no finish_reason", f"the reply had {len(self._chunks)} chunks")

    def token_times(self, asked: int) -> list[float]:
        """When the chunks that held tokens came.

        A token may have no text, so a chunk without text counts unless there are more chunks than
        tokens. Then the closing chunk is the first to go, and the opening ones follow.
        """
        chunks = self._chunks
        surplus = len(chunks) - (asked if self.output_tokens is None else self.output_tokens)
        empty = [index for index, chunk in enumerate(chunks) if not chunk.has_text]
        empty.sort(key=lambda index: index != len(chunks) - 1)
        dropped = set(empty[: max(surplus, 0)])
        return [chunk.time for index, chunk in enumerate(chunks) if index not in dropped]

    def _read_event(self, data: bytes, now: float) -> None:
        if data in (b"", b"[DONE]"):
            return
        try:
            event = _decode(data)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StreamError("unreadable event", str(error)) from None
        if event.error or event.object == "error":
            raise StreamError("error event", error_message(data))
        if usage := event.usage:
            self.output_tokens = usage.completion_tokens
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if event.choices and not self._is_finished:
            choice = event.choices[0]
            if choice.finish_reason in ("error", "abort"):
                raise StreamError("error event", f"finish_reason is {choice.finish_reason!r}")
            self._is_finished = bool(choice.finish_reason)
            # llama.cpp closes with a chunk that only reports usage. Counting cannot tell it from a
            # token, because that server also holds back chunks inside a character.
            is_report = self._is_finished and usage and not choice.text and self._chunks
            if not is_report:
                self._chunks.append(_Chunk(now, bool(choice.text)))


def error_message(body: bytes) -> str:
    """One short line from an error's body, whichever shape the server gives it."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return " ".join(str(found).split())[:300]
