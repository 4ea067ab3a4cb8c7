"""Outputs in OpenAI's shapes. A whole reply is made of the same pieces as a streamed one."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from router.dispatcher import Generation
from router.schemas import Body
from router.text import Detokenizer, Tokenizer
from stage.api import Finish, Token

Json = dict[str, Any]


@dataclass(frozen=True)
class Piece:
    """One token and the text that it completes."""

    token: Token
    text: str
    offset: int  # of that text in the reply
    finish: Finish | None


class Reply(ABC):
    whole_object: str
    chunk_object: str

    def __init__(
        self, generation: Generation, body: Body, model: str, tokenizer: Tokenizer | None
    ) -> None:
        self._generation = generation
        self._request = generation.request
        self._body = body
        self._tokenizer = tokenizer
        self._header = {"id": self._request.id, "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        pieces = [piece async for piece in self._pieces()]
        return self._envelope(self.whole_object, pieces, first=True) | self._usage(len(pieces))

    async def chunks(self) -> AsyncIterator[Json]:
        count = 0
        async for piece in self._pieces():
            yield self._envelope(self.chunk_object, [piece], first=count == 0)
            count += 1
        if self._body.stream_options.include_usage:
            yield self._header | {"object": self.chunk_object, "choices": []} | self._usage(count)

    @abstractmethod
    def _content(self, pieces: Sequence[Piece], first: bool) -> Json:
        """The fields of a choice that hold its text and log-probs."""

    @abstractmethod
    def _holder_of_prompt(self, envelope: Json) -> Json:
        """Where vLLM puts `prompt_token_ids`."""

    @abstractmethod
    def _context(self) -> Sequence[int]:
        """The tokens whose text the reply continues."""

    async def _pieces(self) -> AsyncIterator[Piece]:
        decode = self._tokenizer.decode if self._tokenizer else lambda _: ""
        detokenizer, offset, finish = Detokenizer(decode, self._context()), 0, None
        while not finish:
            output = await self._generation.next()
            token, finish = output.token, output.finish
            assert token is not None
            text = "" if finish is Finish.STOP else detokenizer.push(token.id)
            if finish:
                text += detokenizer.rest()
            yield Piece(token, text, offset, finish)
            offset += len(text)

    def _envelope(self, kind: str, pieces: Sequence[Piece], first: bool) -> Json:
        finish = pieces[-1].finish
        choice = {"index": 0, **self._content(pieces, first), "finish_reason": finish}
        envelope = self._header | {"object": kind, "choices": [choice]}
        if self._body.return_token_ids:
            choice["token_ids"] = [piece.token.id for piece in pieces]
            choice["exit_depths"] = [piece.token.depth for piece in pieces]
            if first:
                self._holder_of_prompt(envelope)["prompt_token_ids"] = self._request.prompt
        if finish:
            route = self._generation.route
            choice["pdloop"] = {
                "prefill": route.prefill.id,
                "decode": route.decode.id,
                "transferred_tokens": len(self._request.prompt) if route.is_split else 0,
                "resumes": self._generation.resumes,
                "seed": self._request.params.seed,
            }
        return envelope

    def _usage(self, outputs: int) -> Json:
        prompt = len(self._request.prompt)
        counts = {"prompt_tokens": prompt, "completion_tokens": outputs}
        return {"usage": counts | {"total_tokens": prompt + outputs}}


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def _content(self, pieces: Sequence[Piece], first: bool) -> Json:
        logprobs = None if self._request.params.logprobs is None else self._logprobs(pieces)
        return {"text": "".join(piece.text for piece in pieces), "logprobs": logprobs}

    def _holder_of_prompt(self, envelope: Json) -> Json:
        choice: Json = envelope["choices"][0]
        return choice

    def _context(self) -> Sequence[int]:
        return self._request.prompt

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        tokens = [piece.token for piece in pieces]
        return {
            "tokens": [self._spell(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": [piece.offset for piece in pieces],
        }

    def _top(self, token: Token) -> dict[str, float]:
        """The chosen token is always among them. Of two that read alike, the likelier stays."""
        top: dict[str, float] = {}
        for candidate, logprob in (*token.alternatives, (token.id, token.logprob)):
            top.setdefault(self._spell(candidate), logprob)
        return top

    def _spell(self, token: int) -> str:
        return self._tokenizer.spell(token) if self._tokenizer else f"token_id:{token}"


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, pieces: Sequence[Piece], first: bool) -> Json:
        message = {"role": "assistant"} if first else {}
        message["content"] = "".join(piece.text for piece in pieces)
        return {"delta" if self._body.stream else "message": message, "logprobs": None}

    def _holder_of_prompt(self, envelope: Json) -> Json:
        return envelope

    def _context(self) -> Sequence[int]:
        return ()
