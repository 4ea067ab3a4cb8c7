"""From a body to a request that is sure to fit on any worker."""

import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from router.errors import ApiError
from router.schemas import Body, ChatBody, CompletionBody
from router.text import Tokenizer
from stage.api import LoopLimits, ParamError, Request, SamplingParams


@dataclass(frozen=True)
class Intake:
    """Its methods tokenize, so call them off the event loop."""

    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    vocab: int
    max_model_len: int
    limits: LoopLimits

    def completion(self, body: CompletionBody) -> Request:
        prompt = body.prompt
        if isinstance(prompt, str):
            prompt = self._encode(prompt, body, "prompt")
        self._check_prompt(prompt, body.max_tokens, "prompt")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "max_tokens must be at least 1, unless echo is set", "max_tokens")
        params = replace(
            self._params(body, body.max_tokens, self.eos_token_ids),
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        return Request(f"cmpl-{uuid.uuid4().hex}", tuple(prompt), params, body.priority)

    def chat(self, body: ChatBody) -> Request:
        tokenizer = self._tokenizer("messages")
        text = tokenizer.render([message.model_dump() for message in body.messages])
        prompt = self._encode(text, body, "messages")
        room = max(1, self.max_model_len - len(prompt))
        max_tokens = body.max_completion_tokens or body.max_tokens or room
        self._check_prompt(prompt, max_tokens, "messages")
        params = self._params(body, max_tokens, self.eos_token_ids | tokenizer.end_of_turn)
        return Request(f"chatcmpl-{uuid.uuid4().hex}", tuple(prompt), params, body.priority)

    def _tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ApiError(400, "this model has no tokenizer; send a prompt of token ids", param)
        return self.tokenizer

    def _encode(self, text: str, body: CompletionBody | ChatBody, param: str) -> list[int]:
        tokenizer = self._tokenizer(param)
        if len(text) > self.max_model_len * tokenizer.longest_token:  # not worth tokenizing
            raise self._too_long(f"the prompt has {len(text)} characters", param)
        return tokenizer.encode(text, add_special_tokens=body.add_special_tokens)

    def _check_prompt(self, prompt: Sequence[int], max_tokens: int, param: str) -> None:
        if not prompt:
            raise ApiError(400, "the prompt is empty; send at least one token", param)
        if len(prompt) + max_tokens > self.max_model_len:
            sizes = f"the prompt has {len(prompt)} tokens and max_tokens is {max_tokens}"
            raise self._too_long(
                sizes, param if len(prompt) >= self.max_model_len else "max_tokens"
            )
        self._check_ids(prompt, param)

    def _check_ids(self, tokens: Sequence[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab:
                message = f"token id {token} is outside the vocabulary of 0 to {self.vocab - 1}"
                raise ApiError(400, message, param)

    def _too_long(self, sizes: str, param: str) -> ApiError:
        limit = f"the maximum context length is {self.max_model_len} tokens"
        return ApiError(400, f"{sizes}, but {limit}", param, "context_length_exceeded")

    def _params(self, body: Body, max_tokens: int, eos: frozenset[int]) -> SamplingParams:
        self._check_ids(body.stop_token_ids, "stop_token_ids")
        params = SamplingParams(
            max_tokens=max_tokens,
            temperature=body.temperature,
            top_k=body.top_k if 0 < body.top_k < self.vocab else 0,
            top_p=body.top_p,
            # A JavaScript client must be able to hold the seed and send it back.
            seed=secrets.randbits(53) if body.seed is None else body.seed,
            stop_token_ids=tuple({*body.stop_token_ids, *(() if body.ignore_eos else eos)}),
            min_loops=body.min_loops,
            max_loops=body.max_loops,
            exit_threshold=body.exit_threshold,
        )
        try:
            return self.limits.resolve(params)
        except ParamError as error:
            raise ApiError(400, str(error), error.param) from None
