"""What all shapes of reply have in common."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.json import encode

from router.dispatch.generation import Generation, OutputDelta
from router.dispatch.output_queue import OutputQueue
from router.protocols.input_processor import ParsedRequest
from router.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's word for no chance, since JSON has no infinity


class Reply(ABC):
    """Long choices are spelled in a thread: thousands of log-probs would hold up every stream."""

    whole_object: str
    chunk_object: str

    def __init__(self, parsed: ParsedRequest, model: str, tokenizer: Tokenizer | None) -> None:
        self.parsed = parsed
        self._tokenizer = tokenizer
        self._header = {"id": parsed.id, "created": int(time.time()), "model": model}
        self._leaders = [each for each in parsed.generations if not each.is_follower]
        self._prompt_tokens = sum(len(each.request.prompt) for each in self._leaders)
        self._outputs = 0

    async def whole(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        """The parts of one JSON object, a choice at a time. No error can follow the first."""
        choices: list[list[OutputDelta]] = [[] for _ in self.parsed.generations]
        async for delta in self._deltas(outputs):
            choices[delta.choice].append(delta)
        rest = self._envelope(self.whole_object, is_first=True) | self._usage()
        before = encode(rest).removesuffix(b"}") + b',"choices":['
        for deltas in choices:
            part = await asyncio.to_thread(lambda own: encode(self._choice(own, True)), deltas)
            yield before + part + (b"]}" if deltas is choices[-1] else b"")
            before = b","

    async def chunks(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        begun: set[int] = set()
        async for delta in self._deltas(outputs):
            is_first, chunk = (
                delta.choice not in begun,
                self._envelope(self.chunk_object, not begun),
            )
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
    def _content(
        self, generation: Generation, deltas: Sequence[OutputDelta], is_first: bool
    ) -> Json:
        """The fields of a choice that hold its text and log-probs."""

    def _envelope(self, kind: str, is_first: bool) -> Json:
        return self._header | {"object": kind}

    async def _deltas(self, outputs: OutputQueue) -> AsyncIterator[OutputDelta]:
        unfinished = len(self.parsed.generations)
        while unfinished:
            delta = await outputs.get()
            unfinished -= delta.finish_reason is not None
            self._outputs += delta.token is not None
            yield delta

    def _choice(self, deltas: Sequence[OutputDelta], is_first: bool) -> Json:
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
        """A prompt counts once, however many choices it has."""
        cached = sum(leader.prefill_stats.cached_tokens for leader in self._leaders)
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._outputs,
            "total_tokens": self._prompt_tokens + self._outputs,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {"usage": usage}

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _token_text(self, token: int) -> str:
        if self.parsed.return_tokens_as_token_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return self._bytes(token).decode(errors="replace")


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
