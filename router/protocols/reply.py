"""The base class of all reply formats."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from msgspec.json import encode

from router.dispatch.generation import Generation, OutputDelta
from router.dispatch.output_queue import OutputQueue
from router.protocols.input_processor import ParsedRequest
from router.text.tokenizer import Tokenizer

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # OpenAI's value for a probability of zero, since JSON has no infinity


class Reply(ABC):
    """A reply formats deltas as JSON. Long choices go to a thread, so as not to stall streams."""

    whole_object: str
    chunk_object: str

    def __init__(self, parsed: ParsedRequest, model: str, tokenizer: Tokenizer | None) -> None:
        self.parsed = parsed
        self._tokenizer = tokenizer
        self._header = {"id": parsed.id, "created": int(time.time()), "model": model}
        self._leaders = [choice for choice in parsed.generations if not choice.is_follower]
        self._prompt_tokens = sum(len(leader.request.prompt) for leader in self._leaders)
        self._completion_tokens = 0

    async def whole(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        """Yield one JSON object, a choice at a time. Errors come only before the first part."""
        choices: list[list[OutputDelta]] = [[] for _ in self.parsed.generations]
        async for delta in self._deltas(outputs):
            choices[delta.choice].append(delta)
        envelope = self._envelope(self.whole_object, is_first=True) | self._usage()
        prefix = encode(envelope).removesuffix(b"}") + b',"choices":['
        for deltas in choices:
            part = await asyncio.to_thread(lambda items: encode(self._choice(items, True)), deltas)
            yield prefix + part + (b"]}" if deltas is choices[-1] else b"")
            prefix = b","

    async def chunks(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        begun: set[int] = set()
        async for delta in self._deltas(outputs):
            is_first = delta.choice not in begun
            chunk = self._envelope(self.chunk_object, not begun)
            begun.add(delta.choice)
            if is_first and self.parsed.generations[delta.choice].echo:
                chunk["choices"] = [await asyncio.to_thread(self._choice, [delta], is_first)]
            else:
                chunk["choices"] = [self._choice([delta], is_first)]
            if self.parsed.include_usage:
                chunk |= self._usage() if self.parsed.continuous_usage_stats else {"usage": None}
            yield encode(chunk)
        if self.parsed.include_usage:
            yield encode(self._envelope(self.chunk_object, False) | {"choices": []} | self._usage())

    @abstractmethod
    def _content(self, generation: Generation, deltas: list[OutputDelta], is_first: bool) -> Json:
        """Return the fields of a choice that hold its text and log-probs."""

    def _envelope(self, kind: str, is_first: bool) -> Json:
        return self._header | {"object": kind}

    async def _deltas(self, outputs: OutputQueue) -> AsyncIterator[OutputDelta]:
        unfinished = len(self.parsed.generations)
        while unfinished:
            delta = await outputs.get()
            unfinished -= delta.finish_reason is not None
            self._completion_tokens += delta.token is not None
            yield delta

    def _choice(self, deltas: list[OutputDelta], is_first: bool) -> Json:
        index, finish_reason = deltas[-1].choice, deltas[-1].finish_reason
        generation = self.parsed.generations[index]
        content = self._content(generation, deltas, is_first)
        choice = {"index": index, **content, "finish_reason": finish_reason}
        if self.parsed.return_token_ids:
            tokens = [delta.token for delta in deltas if delta.token]
            choice["token_ids"] = [token.id for token in tokens]
            choice["exit_depths"] = [token.depth for token in tokens]
        if finish_reason and generation.pair:
            choice["pdloop"] = {
                "prefill": generation.pair.prefill.id,
                "decode": generation.pair.decode.id,
                "transferred_tokens": generation.prefill_stats.transferred_tokens,
                "resumes": generation.resumes,
                "seed": generation.request.params.seed,
            }
        return choice

    def _usage(self) -> Json:
        """Return the `usage` field. A prompt counts once, however many choices it has."""
        cached = sum(leader.prefill_stats.cached_tokens for leader in self._leaders)
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {"usage": usage}

    def _token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _token_text(self, token: int) -> str:
        if self.parsed.return_tokens_as_token_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return self._token_bytes(token).decode(errors="replace")


def finite(logprob: float) -> float:
    return max(logprob, _MIN_LOGPROB)
