"""The parts of a turn's content, in any API, as text in which images have stand-ins."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from router.text.conversation import Json

_TEXT_TYPES = "text", "input_text", "output_text", "reasoning_text", "summary_text"
_MEDIA = re.compile("image|audio|video|document|file")
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/=])[A-Za-z0-9+/=]{256,}")
_TOOL_NEWS = {
    "tool_reference": "The tool {} can now be called.",
    "tool_addition": "The tool {} can now be called.",
    "tool_removal": "The tool {} can no longer be called.",
}


class ContentPart(BaseModel):
    """This describes a part in the OpenAPI document."""

    type: str
    text: str = ""


def _as_parts(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("it should be a string or a list of parts")
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or (kind in _TEXT_TYPES and _read(part) is None):
            raise ValueError('a part should be {"type": "text", "text": a string}')
    return content


def text_of(
    content: Any, *, is_from_tool: bool = False, add_image: Callable[[str], str] | None = None
) -> str:
    """Join texts with line breaks, or raise `ValueError` for a part that the model cannot read.

    A tool's part is described instead. It stays in the history, so a refusal would be for good.
    If the model can see, `add_image` takes an image's source and returns its stand-in.
    """
    texts, separator = list[str](), ""
    for part in _as_parts(content):
        text = _read(part, is_from_tool)
        if text is None and add_image and (source := image_source(part)) is not None:
            texts.append(add_image(source))
            separator = ""
            continue
        if text is None and not is_from_tool:
            kinds = "text, and images with a URL or with data" if add_image else "text"
            raise ValueError(f"{part['type'][:32]} parts are not supported, only {kinds}")
        texts += separator, _describe(part, bool(add_image)) if text is None else text
        separator = "\n"
    return "".join(texts)


def image_source(part: Json) -> str | None:
    """Return an image's URL or base64, as OpenAI, Anthropic, MCP or transformers has it."""
    if part["type"] not in ("image", "image_url", "input_image"):
        return None
    holder = part.get("image_url", part.get("source", part.get("image", part)))
    source = holder.get("url", holder.get("data")) if isinstance(holder, dict) else holder
    return source if isinstance(source, str) else None


def _read(part: Json, is_from_tool: bool = False) -> str | None:
    """Return the text that a part holds, or None if it holds something else."""
    if part["type"] in _TEXT_TYPES and isinstance(text := part.get("text"), str):
        return text  # nearly every part, and a pattern takes several times as long
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "search_result", "content": content}:
            pass
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"content": content},
        }:
            pass
        case {"type": kind, "tool_name": name} | {
            "type": kind,
            "tool": {"name": name} | {"definition": {"name": name}},
        } if kind in _TOOL_NEWS:
            return _TOOL_NEWS[kind].format(name)
        case _:
            return None
    headings = [
        part[key] for key in ("title", "source", "context") if isinstance(part.get(key), str)
    ]
    return "\n".join([*headings, text_of(content, is_from_tool=is_from_tool)])


def _describe(part: Json, can_see: bool) -> str:
    if medium := _MEDIA.search(part["type"]):
        kinds = "text and images that are sent to it" if can_see else "text"
        return f"[The {medium[0]} is left out, since this model reads only {kinds}.]"
    fields = {key: value for key, value in part.items() if key != "cache_control"}
    return _BASE64.sub("...", json.dumps(fields, ensure_ascii=False))


Parts = Annotated[list[Json], BeforeValidator(_as_parts, str | list[ContentPart])]
Text = Annotated[str, BeforeValidator(lambda content: text_of(content), str | list[ContentPart])]
