"""A chat as every API states it, once its body has been translated."""

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]

# In a turn's text, this and a number stand for an image. Clients cannot guess it.
_IMAGE = uuid.uuid4().hex
IMAGE_STAND_IN = re.compile(rf"{_IMAGE}(\d+)_")
_URL = re.compile(r"(?!data:)[a-z][a-z0-9+.-]{0,20}:", re.IGNORECASE)


def image_stand_in(number: int | str) -> str:
    return f"{_IMAGE}{number}_"


class ImagePart(NamedTuple):
    source: str  # a URL, a data URL or bare base64
    place: str  # where the body has it, for messages about it

    @property
    def is_url(self) -> bool:
        return bool(_URL.match(self.source))


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json  # a JSON schema
    is_strict: bool
    place: str  # where the body has `parameters`, for messages about them


@dataclass(frozen=True)
class ToolOffer:
    declarations: Sequence[Json] = ()  # of all tools, as the prompt shows them
    callable: Sequence[Tool] = ()  # those that `tool_choice` leaves
    must_call: bool = False
    may_call_several: bool | None = None  # None until the model's template has decided


@dataclass(frozen=True)
class OutputFormat:
    """The text of a reply must fit this JSON schema, regex, list of choices or grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    place: str


@dataclass(frozen=True)
class Conversation:
    """Messages and declarations have the shapes of OpenAI's chat, which templates expect.

    The arguments of a past call are an object, and a message's role may be `developer`.
    """

    messages: list[Json]
    param: str = "messages"  # the field of the body that holds them
    tools: ToolOffer = field(default_factory=ToolOffer)
    reasoning_effort: str | None = None
    thought_budget: int | None = None  # the most tokens that the reply's thought may take
    splits_reasoning: bool = True  # if false, a thought stays in the reply's text
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    images: Sequence[ImagePart] = ()  # by the numbers of their stand-ins

    @property
    def is_thinking_off(self) -> bool:
        return self.variables.get("enable_thinking", self.reasoning_effort != "none") is False
