"""Outputs in OpenAI's shapes. A whole reply is made of the same pieces as a streamed one."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any

from router.dispatcher import Generation
from router.schemas import Body, CompletionBody
from router.text import Detokenizer, Tokenizer
from stage.api import Finish, PromptReport, Token

Json = dict[str, Any]


@dataclass(frozen=True)
class Piece:
    """One output and the text that it completes."""

    token: Token | None  # none if no tokens were asked for
    text: str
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
        self._report = PromptReport()
        self._outputs = 0

    async def whole(self) -> Json:
        pieces = [piece async for piece in self._pieces()]
        # Spelling out thousands of log-probs would hold up every stream.
        envelope = await asyncio.to_thread(self._envelope, self.whole_object, pieces, True)
        return envelope | self._usage()

    async def chunks(self) -> AsyncIterator[Json]:
        first = True
        async for piece in self._pieces():
            if first and self._is_echoed:
                yield await asyncio.to_thread(self._envelope, self.chunk_object, [piece], first)
            else:
                yield self._envelope(self.chunk_object, [piece], first)
            first = False
        if self._body.stream_options.include_usage:
            yield self._header | {"object": self.chunk_object, "choices": []} | self._usage()

    @abstractmethod
    def _content(self, pieces: Sequence[Piece], first: bool) -> Json:
        """The fields of a choice that hold its text and log-probs."""

    @abstractmethod
    def _holder_of_prompt(self, envelope: Json) -> Json:
        """Where vLLM puts `prompt_token_ids`."""

    @abstractmethod
    def _context(self) -> Sequence[int]:
        """The tokens whose text the reply continues."""

    @property
    def _is_echoed(self) -> bool:
        return isinstance(self._body, CompletionBody) and self._body.echo

    async def _pieces(self) -> AsyncIterator[Piece]:
        decode = self._tokenizer.decode if self._tokenizer else lambda _: ""
        detokenizer, finish = Detokenizer(decode, self._context()), None
        while not finish:
            output = await self._generation.next()
            token, finish = output.token, output.finish
            self._report = output.prompt or self._report
            self._outputs += token is not None
            text = detokenizer.push(token.id) if token and finish is not Finish.STOP else ""
            yield Piece(token, text + detokenizer.rest() if finish else text, finish)

    def _envelope(self, kind: str, pieces: Sequence[Piece], first: bool) -> Json:
        finish = pieces[-1].finish
        choice = {"index": 0, **self._content(pieces, first), "finish_reason": finish}
        envelope = self._header | {"object": kind, "choices": [choice]}
        if self._body.return_token_ids:
            tokens = [piece.token for piece in pieces if piece.token]
            choice["token_ids"] = [token.id for token in tokens]
            choice["exit_depths"] = [token.depth for token in tokens]
            if first:
                self._holder_of_prompt(envelope)["prompt_token_ids"] = self._request.prompt
        if finish:
            route = self._generation.route
            choice["pdloop"] = {
                "prefill": route.prefill.id,
                "decode": route.decode.id,
                "transferred_tokens": self._report.transferred_tokens,
                "resumes": self._generation.resumes,
                "seed": self._request.params.seed,
            }
        return envelope

    def _usage(self) -> Json:
        prompt = len(self._request.prompt)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": self._outputs,
            "total_tokens": prompt + self._outputs,
            "prompt_tokens_details": {"cached_tokens": self._report.cached_tokens},
        }
        return {"usage": usage}


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody
    _offset = 0  # the characters sent so far

    def _content(self, pieces: Sequence[Piece], first: bool) -> Json:
        entries = self._echo() if first and self._is_echoed else []
        entries += [(piece.token, piece.text) for piece in pieces if piece.token]
        text = "".join(text for _, text in entries)
        return {
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(entries),
        }

    def _holder_of_prompt(self, envelope: Json) -> Json:
        choice: Json = envelope["choices"][0]
        return choice

    def _context(self) -> Sequence[int]:
        return self._request.prompt

    def _echo(self) -> list[tuple[Token | None, str]]:
        """The prompt's tokens with their scores, if any, and with their shares of its text."""
        given, tokenizer = self._body.prompt, self._tokenizer
        if tokenizer is None:
            texts = [""] * len(given)
        elif isinstance(given, str):
            texts = tokenizer.split(given, add_special_tokens=self._body.add_special_tokens)
        else:
            detokenizer = Detokenizer(tokenizer.spell, ())
            texts = [detokenizer.push(token) for token in given]
            texts[-1] += detokenizer.rest()
        return list(zip_longest([None, *self._report.scores], texts))

    def _logprobs(self, entries: list[tuple[Token | None, str]]) -> Json:
        """Only an echoed prompt's first token has no score."""
        tokens = [token for token, _ in entries]
        *offsets, self._offset = accumulate(
            (len(text) for _, text in entries), initial=self._offset
        )
        return {
            "tokens": [self._spell(t.id if t else self._request.prompt[0]) for t in tokens],
            "token_logprobs": [token and token.logprob for token in tokens],
            "top_logprobs": [token and self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float]:
        """The chosen token is always among them. Of two that read alike, the likelier stays."""
        top: dict[str, float] = {}
        for candidate, logprob in (*token.alternatives, (token.id, token.logprob)):
            top.setdefault(self._spell(candidate), logprob)
        return top

    def _spell(self, token: int) -> str:
        return self._tokenizer.spell([token]) if self._tokenizer else f"token_id:{token}"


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
