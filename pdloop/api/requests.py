"""Building request bodies from a caller's arguments. The router checks their values."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, TypedDict

from pdloop.api.params import DefaultLimit, SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]  # a mapping has `prompt` or `prompt_token_ids`
Chat = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
_FORMAT_TYPES = "text", "json_object", "json_schema"
_PNG_MODES = "1", "L", "LA", "I;16", "P", "RGB", "RGBA"


class ChatOptions(TypedDict, total=False):
    """Each option is the field of a chat's body that has the same name."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    thinking_token_budget: int | None
    separate_reasoning: bool | None


@dataclass(frozen=True)
class HttpRequest:
    path: str
    body: dict[str, Any]
    text: str | None = None


def from_prompts(prompts: Prompt | Iterable[Prompt], params: Params) -> list[HttpRequest]:
    listed = [prompts] if isinstance(prompts, str | Mapping) else _as_list(prompts, "prompts")
    if listed and isinstance(listed[0], Integral):
        listed = [listed]
    requests = []
    for number, (given, body) in enumerate(zip(listed, _bodies(params, len(listed)), strict=True)):
        prompt = given
        if isinstance(given, Mapping):
            if given.get("multi_modal_data"):
                raise ValueError("multi_modal_data is not supported; put images into a chat")
            prompt = given.get("prompt_token_ids", given.get("prompt"))
        text = prompt if isinstance(prompt, str) else None
        body["prompt"] = [_as_list(prompt, f"prompt {number}") if text is None else text]
        requests.append(HttpRequest("/internal/generate", body, text))
    return requests


def from_chats(
    chats: Chat | Iterable[Chat],
    params: Params,
    options: ChatOptions,
    variables: Mapping[str, Any] | None = None,
) -> list[HttpRequest]:
    for name in options.keys() - ChatOptions.__optional_keys__:
        raise TypeError(f"a chat has no option {name!r}; sampling fields go in SamplingParams")
    listed = _as_list(chats, "messages")
    if is_chat(listed):
        listed = [listed]
    requests = []
    bodies = _bodies(params, len(listed), has_tools=bool(options.get("tools")))
    for messages, body in zip(listed, bodies, strict=True):
        logprobs = {"logprobs": body["logprobs"] is not None, "top_logprobs": body["logprobs"]}
        body |= {
            **logprobs,
            **options,
            "messages": _with_data_urls(messages),
            "chat_template_kwargs": variables,
        }
        requests.append(HttpRequest("/internal/chat", body))
    return requests


def _with_data_urls(messages: Any) -> Any:
    """Turn each of Pillow's images, in a part as vLLM or transformers takes it, into a data URL."""

    def converted(part: Any) -> Any:
        image = part.get("image_pil", part.get("image")) if isinstance(part, Mapping) else None
        if image is None or not hasattr(image, "getexif"):
            return part
        plain = image if image.mode in _PNG_MODES else image.convert("RGBA")
        plain.save(file := io.BytesIO(), "PNG", compress_level=1, exif=image.getexif())
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def with_parts(turn: Any) -> Any:
        has_parts = isinstance(turn, Mapping) and isinstance(turn.get("content"), list | tuple)
        return {**turn, "content": list(map(converted, turn["content"]))} if has_parts else turn

    return list(map(with_parts, messages)) if is_chat(messages) else messages


def is_chat(given: object) -> bool:
    return isinstance(given, Sequence) and bool(given) and isinstance(given[0], Mapping)


def _as_list(given: Any, name: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ValueError(f"{name} cannot be of type {type(given).__name__}")
    return list(given.tolist() if hasattr(given, "tolist") else given)


def _bodies(params: Params, count: int, has_tools: bool = False) -> list[dict[str, Any]]:
    if params is None or isinstance(params, SamplingParams):
        params = [params or SamplingParams()] * count
    listed = _as_list(params, "params")
    if not all(isinstance(each, SamplingParams) for each in listed):
        raise ValueError("params must be a SamplingParams, or a list with one for each prompt")
    if len(listed) != count:
        raise ValueError(f"there are {count} prompts but {len(listed)} params; give one or {count}")
    return [_body(each, has_tools) for each in listed]


def _body(params: SamplingParams, has_tools: bool) -> dict[str, Any]:
    body = {field.name: getattr(params, field.name) for field in fields(SamplingParams)}
    if isinstance(params.max_tokens, DefaultLimit):
        must_be_whole = has_tools or params.response_format or params.structured_outputs
        body["max_tokens"] = None if must_be_whole else int(params.max_tokens)
    body["response_format"] = _response_format(params.response_format)
    return body | {"return_token_ids": True}


def _response_format(given: Any) -> Any:
    """Turn a type that Pydantic knows or a bare JSON schema into what the HTTP API takes."""
    if not isinstance(given, Mapping | None):
        import pydantic  # which a caller with no classes need not wait for

        try:
            given = pydantic.TypeAdapter(given).json_schema()
        except (pydantic.PydanticUserError, TypeError):
            raise ValueError(
                f"response_format is {given!r}, for which Pydantic has no schema"
            ) from None
    if isinstance(given, Mapping) and given.get("type") not in _FORMAT_TYPES:
        return {"type": "json_schema", "json_schema": {"schema": given}}
    return given
