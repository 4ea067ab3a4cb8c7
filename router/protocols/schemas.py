"""The schemas of request bodies, and the fields that are refused."""

import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from router.errors import ApiError
from stage.api import MAX_LOGPROBS, SetupError

log = logging.getLogger(__name__)

# Ignoring these fields would change the output, so each is refused unless it has a listed value.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "length_penalty"], (1,)),
    **dict.fromkeys(["suffix", "tools", "functions", "bad_words", "documents"], ("", [])),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["allowed_token_ids", "truncate_prompt_tokens", "repetition_detection"], ()),
    **dict.fromkeys(["prompt_logprobs", "logprob_token_ids", "cache_salt"], ()),
    **dict.fromkeys(["chat_template", "prompt_embeds", "audio", "web_search_options"], ()),
    **dict.fromkeys(["reasoning_effort", "thinking_token_budget"], ()),
    **dict.fromkeys(["num_steps", "total_ut_steps", "early_exit_threshold", "max_loop"], ()),
    "use_beam_search": (False,),
    "structured_outputs": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}
_MAX_MESSAGES = 16384
_MAX_TOKEN_IDS = 1024  # for `logit_bias` and `stop_token_ids`
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024
_MAX_LOGGED_FIELDS = 256
_logged_fields: set[str] = set()


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parse_bias_keys(biases: Any) -> Any:
    if not isinstance(biases, dict):
        return biases
    if len(biases) > _MAX_TOKEN_IDS:
        raise ValueError(f"it should have at most {_MAX_TOKEN_IDS} entries")
    if not all(re.fullmatch(r"-?[0-9]{1,100}", key) for key in biases):
        raise ValueError("its keys should be token ids")
    return {int(key): bias for key, bias in biases.items()}


def _as_prompt_list(given: Any) -> list[str | list[int]]:
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_batch else [given]
    for prompt in prompts:
        is_tokens = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
        if not (is_tokens or isinstance(prompt, str)):
            raise ValueError("it should be a string, a list of token ids, or a list of those")
    return list(prompts)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind != "text":
            raise ValueError(f"{kind[:32]} parts are not supported, only text")
        if not (kind == "text" and isinstance(part.get("text"), str)):
            raise ValueError('a part should be {"type": "text", "text": a string}')
    return "\n".join(part["text"] for part in content)


def _template_role(role: Any) -> Any:
    return "system" if role == "developer" else role  # chat templates know only the older name


Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]],
    Field(max_length=_MAX_STOPS, fail_fast=True),
    BeforeValidator(_as_list),
]
Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_parse_bias_keys)
]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_means_the_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class Body(_Object):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = UNSUPPORTED

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        try:
            body = cls.model_validate(from_json(raw, allow_inf_nan=False))
        except pydantic.ValidationError as error:
            raise _to_api_error(error) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        for name, value in (body.model_extra or {}).items():
            if name not in cls.unsupported:
                _log_once(name[:64])
            elif value not in cls.unsupported[name]:
                raise ApiError(400, f"{name} is not supported; leave it out", name)
        return body


class SamplingFields(_Object):
    """A model's generation_config.json may give defaults for these fields."""

    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)

    @staticmethod
    def defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
        try:
            checked = SamplingFields.model_validate(dict(generation_config))
        except pydantic.ValidationError as error:
            problem = f"generation_config.json has a bad {_to_api_error(error)}"
            raise SetupError(f"{problem}; change or remove that entry") from None
        return checked.model_dump(include=set(SamplingFields.model_fields), exclude_unset=True)


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body, SamplingFields):
    """Completions and chats have these fields in common."""

    n: int = Field(1, ge=1, lt=2**63)
    max_tokens: int | None = Field(None, ge=1)  # None means the rest of the context
    min_tokens: int = Field(0, ge=0)
    seed: Int64 | None = None
    logit_bias: Biases = Field({})
    stop: Stops = Field([])
    stop_token_ids: list[int] = Field([], max_length=_MAX_TOKEN_IDS, fail_fast=True)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    min_loops: int | None = None
    max_loops: int | None = None
    exit_threshold: float | None = None
    priority: Int64 = 0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionBody(GenerationBody):
    prompt: Annotated[Any, AfterValidator(_as_prompt_list)]
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True


class NativeCompletionBody(CompletionBody):
    """The Python API sends this body. Without `max_tokens`, it may use the rest of the context."""

    max_tokens: int | None = Field(None, ge=1)


class Message(_Object):
    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(_template_role)]
    content: Annotated[str, BeforeValidator(_join_parts)]

    @model_validator(mode="before")
    @classmethod
    def _refuse_tools(cls, data: Any) -> Any:
        if isinstance(data, dict):
            fields = "tool_calls", "function_call", "tool_call_id"
            for name in filter(data.get, fields):
                raise ValueError(f"{name} is not supported")
            # Drop empty tool fields too, since a template may test only for their presence.
            return {name: value for name, value in data.items() if name not in fields}
        return data


Messages = Annotated[list[Message], Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)]


class ChatTemplateOptions(_Object):
    """These options control how messages become a prompt."""

    add_generation_prompt: bool | None = None  # None means true, unless `continue_final_message`
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})


class ChatBody(GenerationBody, ChatTemplateOptions):
    unsupported = UNSUPPORTED | {"echo": (False,)}

    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    add_special_tokens: bool = False


class TokenizeBody(Body, ChatTemplateOptions):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # None means true for a prompt, false for messages
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)


def _to_api_error(error: pydantic.ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    if not first["loc"]:
        return ApiError(400, "the body should be a JSON object")
    path = ".".join(map(str, first["loc"]))
    problem = first["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{path}: {problem}", str(first["loc"][0]))


def _log_once(name: str) -> None:
    if name not in _logged_fields and len(_logged_fields) < _MAX_LOGGED_FIELDS:
        _logged_fields.add(name)
        log.warning("ignoring the unknown request field %r", name)
