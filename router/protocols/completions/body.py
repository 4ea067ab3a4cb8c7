"""The body of a completion."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from router.errors import ApiError
from router.protocols.generation_body import GenerationBody, NumLogprobs, Scoring
from router.protocols.schemas import whole_numbers

_Prompts = str | list[int] | list[str | list[int]]


def _as_prompt_list(given: Any) -> list[str | list[int]]:
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = list(map(whole_numbers, given if is_batch else [given]))
    for prompt in prompts:
        is_tokens = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
        if not (is_tokens or isinstance(prompt, str)):
            raise ValueError("it should be a string, a list of token ids, or a list of those")
    return prompts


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
