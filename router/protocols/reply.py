"""What all shapes of reply have in common."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.json import encode

from router.dispatch.generation import Generation, Piece
from router.dispatch.output_queue import Inbox
from router.protocols.input_processor import Order
from router.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's word for no chance, since JSON has no infinity


class Reply(ABC):
    """Long choices are spelled in a thread: thousands of log-probs would hold up every stream."""

    whole_object: str
    chunk_object: str

    def __init__(self, order: Order, model: str, tokenizer: Tokenizer | None) -> None:
        self.order = order
        self._tokenizer = tokenizer
        self._header = {"id": order.id, "created": int(time.time()), "model": model}
        self._leaders = [each for each in order.generations if not each.is_follower]
        self._prompt_tokens = sum(len(each.request.prompt) for each in self._leaders)
        self._outputs = 0

    async def whole(self, inbox: Inbox) -> AsyncIterator[bytes]:
        """The parts of one JSON object, a choice at a time. No error can follow the first."""
        choices: list[list[Piece]] = [[] for _ in self.order.generations]
        async for piece in self._pieces(inbox):
            choices[piece.choice].append(piece)
        rest = self._envelope(self.whole_object, is_first=True) | self._usage()
        before = encode(rest).removesuffix(b"}") + b',"choices":['
        for pieces in choices:
            part = await asyncio.to_thread(lambda own: encode(self._choice(own, True)), pieces)
            yield before + part + (b"]}" if pieces is choices[-1] else b"")
            before = b","

    async def chunks(self, inbox: Inbox) -> AsyncIterator[bytes]:
        begun: set[int] = set()
        async for piece in self._pieces(inbox):
            is_first, chunk = (
                piece.choice not in begun,
                self._envelope(self.chunk_object, not begun),
            )
            begun.add(piece.choice)
            if is_first and self.order.generations[piece.choice].echo:
                chunk["choices"] = [await asyncio.to_thread(self._choice, [piece], is_first)]
            else:
                chunk["choices"] = [self._choice([piece], is_first)]
            if self.order.ends_with_usage:
                chunk |= self._usage() if self.order.has_running_usage else {"usage": None}
            yield encode(chunk)
        if self.order.ends_with_usage:
            yield encode(self._envelope(self.chunk_object, False) | {"choices": []} | self._usage())

    @abstractmethod
    def _content(self, generation: Generation, pieces: Sequence[Piece], is_first: bool) -> Json:
        """The fields of a choice that hold its text and log-probs."""

    def _envelope(self, kind: str, is_first: bool) -> Json:
        return self._header | {"object": kind}

    async def _pieces(self, inbox: Inbox) -> AsyncIterator[Piece]:
        unfinished = len(self.order.generations)
        while unfinished:
            piece = await inbox.get()
            unfinished -= piece.finish is not None
            self._outputs += piece.token is not None
            yield piece

    def _choice(self, pieces: Sequence[Piece], is_first: bool) -> Json:
        index, finish = pieces[-1].choice, pieces[-1].finish
        generation = self.order.generations[index]
        content = self._content(generation, pieces, is_first)
        choice = {"index": index, **content, "finish_reason": finish}
        if self.order.has_token_ids:
            tokens = [piece.token for piece in pieces if piece.token]
            choice["token_ids"] = [token.id for token in tokens]
            choice["exit_depths"] = [token.depth for token in tokens]
        if finish and generation.route:
            choice["pdloop"] = {
                "prefill": generation.route.prefill.id,
                "decode": generation.route.decode.id,
                "transferred_tokens": generation.report.transferred_tokens,
                "resumes": generation.resumes,
                "seed": generation.request.params.seed,
            }
        return choice

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        cached = sum(leader.report.cached_tokens for leader in self._leaders)
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._outputs,
            "total_tokens": self._prompt_tokens + self._outputs,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {"usage": usage}

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.spelling(token) if self._tokenizer else b""

    def _spell(self, token: int) -> str:
        if self.order.spells_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return self._bytes(token).decode(errors="replace")


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
