"""The bodies of requests, and what is refused in them."""

import logging
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from router.errors import ApiError

log = logging.getLogger(__name__)

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]

# Fields that would change the output if they were ignored, each with the values that would not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["n", "best_of", "repetition_penalty", "length_penalty"], (1,)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "min_p", "min_tokens"], (0,)),
    **dict.fromkeys(["use_beam_search", "continue_final_message"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], (True,)),
    **dict.fromkeys(["stop", "suffix", "tools", "functions", "bad_words"], ("", [])),
    **dict.fromkeys(["logit_bias", "chat_template_kwargs", "structured_outputs"], ({},)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"], ()),
    **dict.fromkeys(["chat_template", "prompt_embeds", "audio"], ()),
    **dict.fromkeys(["num_steps", "total_ut_steps", "early_exit_threshold", "max_loop"], ()),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}
_MOST_MESSAGES = 16384
_MOST_REMEMBERED = 256
_ignored: set[str] = set()


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_means_the_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    """What completions and chats have in common."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = _UNSUPPORTED

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: Int64 | None = None
    priority: Int64 = 0
    stop_token_ids: list[int] = Field([], fail_fast=True)
    min_loops: int | None = None
    max_loops: int | None = None
    exit_threshold: float | None = None
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate(from_json(raw, allow_inf_nan=False))
        except pydantic.ValidationError as error:
            raise _explain(error) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        for name, value in (body.model_extra or {}).items():
            if name not in cls.unsupported:
                _log_once(name[:64])
            elif value not in cls.unsupported[name]:
                raise ApiError(400, f"{name} is not supported; leave it out", name)
        return body


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("a list of prompts is not supported; send one request for each")
        prompt = prompt[0]
    is_tokens = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if not (is_tokens or isinstance(prompt, str)):
        raise ValueError("it should be a string or a list of token ids")
    return prompt


class CompletionBody(Body):
    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    add_special_tokens: bool = True


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (
            isinstance(part, dict)
            and part.get("type") == "text"
            and isinstance(part.get("text"), str)
        ):
            raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)


def _template_role(role: Any) -> Any:
    return "system" if role == "developer" else role  # chat templates know only the older name


class Message(_Object):
    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(_template_role)]
    content: Annotated[str, BeforeValidator(_join_parts)]

    @model_validator(mode="before")
    @classmethod
    def _no_tools(cls, data: Any) -> Any:
        if isinstance(data, dict) and (data.get("tool_calls") or data.get("function_call")):
            raise ValueError("tool calls are not supported")
        return data


class ChatBody(Body):
    unsupported = _UNSUPPORTED | {"echo": (False,), "logprobs": (False,), "top_logprobs": (0,)}

    messages: list[Message] = Field(min_length=1, max_length=_MOST_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    add_special_tokens: bool = False


def _explain(error: pydantic.ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    if not first["loc"]:
        return ApiError(400, "the body should be a JSON object")
    path = ".".join(map(str, first["loc"]))
    return ApiError(
        400, f"{path}: {first['msg'].removeprefix('Value error, ')}", str(first["loc"][0])
    )


def _log_once(name: str) -> None:
    if name not in _ignored and len(_ignored) < _MOST_REMEMBERED:
        _ignored.add(name)
        log.warning("ignoring the unknown request field %r", name)
