"""The bodies of a request for a message, and of one for the count of its tokens."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag

from router.protocols.bodies.formats import SchemaHolder
from router.protocols.bodies.generation_body import (
    MESSAGE_LIST,
    ConversationBody,
    ReasoningEffort,
    Stops,
)
from router.protocols.bodies.parts import Parts, Text, text_of
from router.protocols.bodies.schemas import (
    CHAT_SPELLINGS,
    UNSUPPORTED,
    ChatTurn,
    Object,
    only_types,
)
from router.protocols.bodies.tools import (
    TOOL_LIST,
    Function,
    Mode,
    Parameters,
    offer_tools,
)
from router.protocols.bodies.turns import ResultFields, Turns
from router.text.conversation import Conversation, Json, OutputFormat

_BILLING_HEADER = "x-anthropic-billing-header:"
_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class PartBlock(Object):
    """This is a text, or any other block that is a part of a turn's content."""

    type: str

    @property
    def part(self) -> Json:
        return {"type": self.type, **(self.model_extra or {})}


class ThinkingBlock(Object):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def add_to(self, turns: Turns) -> None:
        turns.add_thought(self.thinking)


class ToolUseBlock(Object):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: Json = Field({})

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.id, self.name, self.input)


class ToolResultBlock(ResultFields):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: Parts = Field([])

    def add_to(self, turns: Turns) -> None:
        turns.add_result(self.tool_use_id, self._result_text(self.content, turns))


def _block_tag(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind in ("thinking", "redacted_thinking"):
        return "thinking"
    return kind if kind in ("tool_use", "tool_result") else "part"


ContentBlock = Annotated[
    Annotated[PartBlock, Tag("part")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")],
    Discriminator(_block_tag),
]


def _as_blocks(content: Any) -> Any:
    if content == [] or isinstance(content, str):
        return [{"type": "text", "text": content or ""}]
    return content


def _without_billing_header(system: Any) -> Any:
    """Claude Code begins with a block that differs each time, which would defeat the cache."""
    first = system[0] if isinstance(system, list) and system else None
    is_header = isinstance(first, dict) and str(first.get("text")).startswith(_BILLING_HEADER)
    return system[1:] if is_header else system


class MessageTurn(ChatTurn):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock], MESSAGE_LIST, BeforeValidator(_as_blocks, str | list[ContentBlock])
    ]

    def add_to(self, turns: Turns) -> None:
        """Add the turn. Results are turns of their own, which come before what the user says."""
        if self.role == "assistant":
            turns.add(self.role, [])
        parts = [block.part for block in self.content if isinstance(block, PartBlock)]
        for block in self.content:
            if not isinstance(block, PartBlock):
                block.add_to(turns)
        if parts and self.role == "assistant":
            turns.add_text(text_of(parts))
        elif parts:
            turns.add(self.role, parts)


class ClientTool(Function):
    parameters: Parameters = Field(alias="input_schema")


class ToolChoice(Object):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


SchemaFormat = Annotated[SchemaHolder, only_types("formats", "json_schema")]


class OutputConfig(Object):
    format: SchemaFormat | None = None
    effort: ReasoningEffort | None = None


class CountTokensBody(ConversationBody):
    unsupported = UNSUPPORTED | CHAT_SPELLINGS | {"mcp_servers": ([],), "container": ()}

    messages: Annotated[list[MessageTurn], MESSAGE_LIST]
    system: Annotated[Text, BeforeValidator(_without_billing_header)] = ""
    tools: Annotated[
        list[Annotated[ClientTool, only_types("tools", "custom", default="custom")]], TOOL_LIST
    ] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    older_format: SchemaFormat | None = Field(None, alias="output_format")

    def conversation(self, can_see: bool = False) -> Conversation:
        turns = Turns(self.system, can_see).read(self.messages, "messages")
        choice = self.tool_choice
        names = [choice.name] if choice.type == "tool" else None
        only_one = True if names else choice.disable_parallel_tool_use
        several = None if only_one is None else not only_one
        offer = offer_tools(self.tools, "input_schema", _MODES[choice.type], names, several)
        chat = self._conversation(turns, tools=offer, reasoning_effort=self.output_config.effort)
        last = turns.last
        if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
            return replace(chat, add_generation_prompt=False, continue_final_message=True)
        return chat


class MessagesBody(CountTokensBody):
    reply_id_prefix: ClassVar[str] = "msg_"
    max_tokens: int = Field(ge=1)
    n: int = Field(1, ge=1, le=1)
    stop: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))

    def _formats(self) -> Iterator[OutputFormat]:
        yield from super()._formats()
        if wanted := self.output_config.format:
            yield OutputFormat("json", wanted.json_schema, "output_config.format.schema")
        if wanted := self.older_format:
            yield OutputFormat("json", wanted.json_schema, "output_format.schema")
