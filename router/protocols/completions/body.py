"""The body of a completion."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from router.protocols.generation_body import GenerationBody, NumLogprobs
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
    add_special_tokens: bool = True


class NativeCompletionBody(CompletionBody):
    """The Python API sends this body. Without `max_tokens`, it may use the rest of the context."""

    max_tokens: int | None = Field(None, ge=1)
