"""The body of a completion."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec
from pydantic import BeforeValidator, Field

from router.errors import ApiError
from router.protocols.bodies.generation_body import GenerationBody, NumLogprobs, Scoring
from router.protocols.bodies.schemas import whole_numbers

_PromptList = list[str | list[int]]
_Prompts = str | list[int] | _PromptList


def _as_prompt_list(given: Any) -> _PromptList:
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_batch else [given]
    with suppress(msgspec.ValidationError):  # a search for points is slow, and seldom needed
        return msgspec.convert(prompts, _PromptList)
    with suppress(msgspec.ValidationError):
        return msgspec.convert(list(map(whole_numbers, prompts)), _PromptList)
    raise ValueError("it should be a string, a list of token ids, or a list of those")


class CompletionBody(GenerationBody):
    has_token_ids = True

    prompt: Annotated[Any, BeforeValidator(_as_prompt_list, _Prompts)]
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: NumLogprobs | None = None
    exit_from: int | None = None
    add_special_tokens: bool = True

    def scoring(self) -> Scoring:
        if not self.echo:
            if self.max_tokens == 0:
                raise ApiError(
                    400, "max_tokens must be at least 1, unless echo is set", "max_tokens"
                )
            if self.exit_from is not None:
                raise ApiError(400, "exit_from scores the prompt, so it needs echo", "exit_from")
        return Scoring(self.logprobs if self.echo else None, self.exit_from, self.echo)
