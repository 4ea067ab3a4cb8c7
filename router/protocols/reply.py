"""The base class of all reply formats."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import NamedTuple

from msgspec.json import encode
from msgspec.structs import replace

from router.dispatch.generation import OutputDelta
from router.dispatch.output_queue import OutputQueue
from router.errors import ApiError
from router.protocols.bodies.custom_tools import CustomCalls
from router.protocols.input_processor import ParsedRequest
from router.text.conversation import Json
from router.text.tokenizer import Tokenizer


class Usage(NamedTuple):
    """Usage counts a request's tokens. A prompt counts once, however many choices it has."""

    prompt: int
    cached: int
    output: int
    reasoning: int


class Reply(ABC):
    """A reply translates a request's events. Whole or streamed, it sees the same ones."""

    def __init__(self, parsed: ParsedRequest, model: str, tokenizer: Tokenizer | None) -> None:
        self.parsed = parsed
        self._model, self._tokenizer, self._created = model, tokenizer, int(time.time())
        self._leaders, self._prompt_tokens = parsed.leaders, parsed.prompt_tokens
        self._output_tokens = self._reasoning_tokens = 0

    @abstractmethod
    def whole(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        """Yield one JSON object, a choice at a time. Errors come only before the first part."""

    @abstractmethod
    def stream(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        """Yield the server-sent events of each output, which may be none."""

    @abstractmethod
    def stream_error(self, error: ApiError) -> bytes:
        """Return the events that end a stream which has failed."""

    async def _deltas(self, outputs: OutputQueue) -> AsyncIterator[OutputDelta]:
        unfinished = len(self.parsed.generations)
        names = self.parsed.custom_tools
        custom_calls = [CustomCalls(names) for _ in range(unfinished)] if names else []
        while unfinished:
            delta = await outputs.get()
            if custom_calls:
                is_last = delta.finish_reason is not None
                events = [*custom_calls[delta.choice].rewrite(delta.events, is_last)]
                delta = replace(delta, events=events)
            unfinished -= delta.finish_reason is not None
            self._output_tokens += delta.token is not None
            self._reasoning_tokens += delta.is_reasoning
            yield delta

    def _usage(self) -> Usage:
        cached = sum(leader.prefill_stats.cached_tokens for leader in self._leaders)
        return Usage(self._prompt_tokens, cached, self._output_tokens, self._reasoning_tokens)


def data_event(data: Json) -> bytes:
    return b"data: %s\n\n" % encode(data)


def named_event(data: Json) -> bytes:
    return b"event: %s\n%s" % (data["type"].encode(), data_event(data))
