"""Reading one streamed completion: when its tokens came, and whether it ended well. No I/O."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Struct

from pdloop.client.http import RequestError, error_message
from pdloop.client.sse import DONE


class _Details(Struct):
    cached_tokens: int | None = None


class _ReportedUsage(Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]] | None = None


class _StreamEvent(Struct):
    choices: list[_Choice] | None = None
    usage: _ReportedUsage | None = None
    error: Any = None
    object: str | None = None


class _Arrival(NamedTuple):
    time: float
    has_text: bool


_decode = msgspec.json.Decoder(_StreamEvent).decode


class StreamedReply:
    def __init__(self) -> None:
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self._chunks: list[_Arrival] = []
        self._token_ids: list[int] = []
        self._is_finished = False

    def check_finished(self) -> None:
        if not self._is_finished:
            raise RequestError("no finish_reason", f"the reply had {len(self._chunks)} chunks")

    def token_ids(self) -> list[int] | None:
        """Return the reply's tokens, unless the server named none, or not as many as it counted."""
        is_whole = self._token_ids and self.output_tokens in (None, len(self._token_ids))
        return self._token_ids if is_whole else None

    def token_times(self, asked: int) -> list[float]:
        """Return the arrival times of the chunks that held tokens.

        A token may have no text, so a chunk without text counts unless there are more chunks than
        tokens. In that case the closing chunk is dropped first, and then the opening ones.
        """
        chunks = self._chunks
        surplus = len(chunks) - (asked if self.output_tokens is None else self.output_tokens)
        empty = [index for index, chunk in enumerate(chunks) if not chunk.has_text]
        empty.sort(key=lambda index: index != len(chunks) - 1)
        dropped = set(empty[: max(surplus, 0)])
        return [chunk.time for index, chunk in enumerate(chunks) if index not in dropped]

    def add_event(self, data: bytes, now: float) -> None:
        if data == DONE:
            return
        try:
            event = _decode(data)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise RequestError("unreadable event", str(error)) from None
        if event.error or event.object == "error":
            raise RequestError("error event", error_message(data))
        if usage := event.usage:
            self.output_tokens = usage.completion_tokens
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if event.choices and not self._is_finished:
            choice = event.choices[0]
            if choice.finish_reason in ("error", "abort"):
                raise RequestError("error event", f"finish_reason is {choice.finish_reason!r}")
            self._token_ids += choice.token_ids or ()
            self._is_finished = bool(choice.finish_reason)
            # llama.cpp closes with a chunk that only reports usage. Counting cannot tell it from a
            # token, because that server also holds back chunks inside a character.
            is_report = self._is_finished and usage and not choice.text and self._chunks
            if not is_report:
                self._chunks.append(_Arrival(now, bool(choice.text)))
