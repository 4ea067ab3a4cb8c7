"""Turning clients' text and messages into valid token ids, and back."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from router.errors import ApiError
from router.protocols.schemas import ChatTemplateOptions, DetokenizeBody, Message, TokenizeBody
from router.text.tokenizer import Tokenizer

_TOKENIZE_LIMIT = 2**18  # for /tokenize and /detokenize, which also take whole documents


@dataclass(frozen=True)
class PromptEncoder:
    """A prompt encoder renders, tokenizes and checks prompts. Call it off the event loop."""

    tokenizer: Tokenizer | None
    vocab: int
    max_model_len: int

    def require_tokenizer(self, param: str | None) -> Tokenizer:
        if self.tokenizer is None:
            raise ApiError(400, "this model has no tokenizer, so it takes only token ids", param)
        return self.tokenizer

    def render(self, messages: list[Message], options: ChatTemplateOptions) -> str:
        continues = options.continue_final_message
        if continues and options.add_generation_prompt:
            param = "add_generation_prompt"
            raise ApiError(400, f"{param} must be false with continue_final_message", param)
        return self.require_tokenizer("messages").template.render(
            [message.model_dump() for message in messages],
            add_generation_prompt=not continues and options.add_generation_prompt is not False,
            continue_final_message=continues,
            variables=options.chat_template_kwargs,
        )

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        tokenizer = self.require_tokenizer(param)
        if tokenizer.surely_exceeds(text, self.max_model_len):
            raise self._over_context_length(f"the prompt has {len(text)} characters", param)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def check(self, prompt: Collection[int], max_tokens: int | None, param: str) -> int:
        """Check that a prompt is valid and fits, and return how many tokens may be generated."""
        room = self.max_model_len - len(prompt)
        if not prompt:
            raise ApiError(400, "the prompt is empty; send at least one token", param)
        if room < (1 if max_tokens is None else max_tokens):
            rest = "leaves no room" if max_tokens is None else f"max_tokens is {max_tokens}"
            sizes = f"the prompt has {len(prompt)} tokens and {rest}"
            raise self._over_context_length(sizes, "max_tokens" if room > 0 else param)
        self.check_ids(prompt, param)
        return room if max_tokens is None else max_tokens

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab:
                message = f"token id {token} is outside the vocabulary of 0 to {self.vocab - 1}"
                raise ApiError(400, message, param)

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        if body.messages is not None and body.prompt is None:
            text, param = self.render(body.messages, body), "messages"
        elif body.prompt is not None and body.messages is None:
            text, param = body.prompt, "prompt"
        else:
            raise ApiError(400, "send either prompt or messages", "prompt")
        tokenizer = self.require_tokenizer(param)
        if tokenizer.surely_exceeds(text, self._tokenize_limit):
            raise self._over_tokenize_limit(param)
        special = param == "prompt" if body.add_special_tokens is None else body.add_special_tokens
        tokens = tokenizer.encode(text, add_special_tokens=special)
        if len(tokens) > self._tokenize_limit:
            raise self._over_tokenize_limit(param)
        token_strs = list(map(tokenizer.id_to_token, tokens)) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self.max_model_len,
            "tokens": tokens,
            "token_strs": token_strs,
        }

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        if len(body.tokens) > self._tokenize_limit:
            raise self._over_tokenize_limit("tokens")
        self.check_ids(body.tokens, "tokens")
        return {"prompt": self.require_tokenizer("tokens").decode_with_special(body.tokens)}

    @property
    def _tokenize_limit(self) -> int:
        return max(_TOKENIZE_LIMIT, self.max_model_len)

    def _over_tokenize_limit(self, param: str) -> ApiError:
        limit = f"this route takes at most {self._tokenize_limit} tokens"
        return ApiError(400, f"{param} is too long: {limit}; send it in parts", param)

    def _over_context_length(self, sizes: str, param: str) -> ApiError:
        limit = f"the maximum context length is {self.max_model_len} tokens"
        return ApiError(400, f"{sizes}, but {limit}", param, "context_length_exceeded")
