"""What the schemas of all request bodies build on, and the fields that are refused."""

import logging
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from router.errors import ApiError
from router.protocols.bodies.json_text import parse_json

log = logging.getLogger(__name__)

_ADAPTER_FIELDS = (
    *("lora", "loras", "lora_path", "lora_name", "lora_id", "lora_request", "lora_adapter"),
    *("adapter", "adapters", "adapter_path", "adapter_name", "adapter_id", "merged_adapters"),
)
# Ignoring these fields would change the output, so each is refused unless it has a listed value.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "length_penalty"], (1,)),
    **dict.fromkeys(["suffix", "tools", "functions", "bad_words", "documents"], ("", [])),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["allowed_token_ids", "truncate_prompt_tokens", "repetition_detection"], ()),
    **dict.fromkeys(["prompt_logprobs", "logprob_token_ids", "exit_from"], ()),
    **dict.fromkeys(["chat_template", "prompt_embeds", "audio", "web_search_options"], ()),
    **dict.fromkeys(["multi_modal_data", "image_data", "mm_processor_kwargs"], ({}, [])),
    **dict.fromkeys(["reasoning_effort", "thinking_token_budget"], ()),
    **dict.fromkeys(["num_steps", "total_ut_steps", "early_exit_threshold", "max_loop"], ()),
    **dict.fromkeys(["reasoning", "structural_tag", "guided_whitespace_pattern"], ()),
    **dict.fromkeys(["thinking", "thinking_budget", "thinking_budget_tokens"], ()),
    **dict.fromkeys(["budget_tokens", "reasoning_budget", "max_thinking_tokens"], ()),
    **dict.fromkeys(["custom_logit_processor", "custom_params", "logits_processors"], ("", {}, [])),
    **dict.fromkeys(["json_schema", "regex", "ebnf", "grammar", "stop_regex"], ("", {}, [])),
    **dict.fromkeys(_ADAPTER_FIELDS, ("", [], {})),
    "kv_transfer_params": ({},),  # with which another system's router would split the request
    "include_reasoning": (True,),
    "use_beam_search": (False,),
    "modalities": (["text"],),
}
CHAT_SPELLINGS = {"max_completion_tokens": (), "logprobs": (False,), "top_logprobs": (0,)}
_MAX_LOGGED_FIELDS = 256
_logged_fields: set[str] = set()


def whole(value: Any) -> Any:
    """Read 16.0 as 16, since some languages write every number with a point."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def whole_numbers(values: Any) -> Any:
    has_points = isinstance(values, list) and float in set(map(type, values))
    return list(map(whole, values)) if has_points else values


TokenIds = Annotated[list[int], Field(fail_fast=True), BeforeValidator(whole_numbers)]


class Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")
    has_token_ids: ClassVar[bool] = False  # in lists as long as prompts

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        try:
            return cls.model_validate(parse_json(raw, has_token_ids=cls.has_token_ids))
        except pydantic.ValidationError as error:
            raise to_api_error(error) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    @model_validator(mode="before")
    @classmethod
    def _null_means_the_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {
                name: whole(value) if type(value) is float else value
                for name, value in data.items()
                if value is not None
            }
        return data


class ChatTurn(Object):
    """This is a turn of a conversation in any API. A reply or a tool's result may have no text."""

    @model_validator(mode="before")
    @classmethod
    def _null_text_is_empty(cls, data: Any) -> Any:
        may_be_empty = isinstance(data, dict) and data.get("role") in ("assistant", "tool")
        return data | {"content": ""} if may_be_empty and data.get("content") is None else data


class References(NamedTuple):
    """What a body names of the stored responses."""

    previous_response_id: str | None
    item_ids: list[str]


class Body(Object):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = UNSUPPORTED

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        body = super().parse(raw)
        for name, value in (body.model_extra or {}).items():
            if name not in cls.unsupported:
                _log_once(name[:64])
            elif value not in cls.unsupported[name]:
                raise ApiError(400, f"{name} is not supported; leave it out", name)
        return body

    def references(self) -> References | None:
        return None

    def expand(self, stored: list[bytes]) -> None:
        """Take in the stored items that `references` names."""


def type_of(value: Any, noun: str, types: tuple[str, ...], default: str | None) -> str:
    """Return an object's `type`, or refuse it by its name if it is not among `types`."""
    if not isinstance(value, dict):
        raise ValueError("it should be an object")
    if (kind := value.get("type") or default) not in types:
        problem = f"{kind[:40]} {noun} are not supported" if isinstance(kind, str) else "no type"
        raise ValueError(f"{problem}; the type should be {' or '.join(types)}")
    return str(kind)


def only_types(noun: str, *types: str, default: str | None = None) -> BeforeValidator:
    """Return a validator that refuses an object of any other `type` by its name."""

    def check(value: Any) -> Any:
        kind = type_of(value, noun, types, default)
        return value | {"type": kind}

    return BeforeValidator(check)


def to_api_error(error: pydantic.ValidationError) -> ApiError:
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
