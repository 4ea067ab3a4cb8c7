"""The body of a request for a response."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from router.errors import ApiError
from router.protocols.formats import ANY_OBJECT, JsonSchema
from router.protocols.generation_body import (
    MESSAGE_LIST,
    ConversationBody,
    ReasoningEffort,
    ThoughtBudget,
)
from router.protocols.schemas import (
    CHAT_SPELLINGS,
    UNSUPPORTED,
    ChatTurn,
    Object,
    only_types,
    text_parts,
)
from router.protocols.tools import (
    TOOL_LIST,
    ChoiceType,
    Function,
    Mode,
    ToolName,
    add_to_assistant_turn,
    add_to_turn,
    from_mode,
    offer_tools,
    past_call,
)
from router.text.conversation import Conversation, Json, OutputFormat

Text = Annotated[str, text_parts("input_text", "output_text", "text")]


class MessageItem(ChatTurn):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    def add_to(self, messages: list[Json]) -> None:
        if self.role == "assistant":
            add_to_assistant_turn(messages, self.content)
        else:  # a system turn may follow `instructions`, and must then be able to join them
            add_to_turn(messages, "user" if self.role == "user" else "developer", self.content)


class CallItem(Object):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""

    def add_to(self, messages: list[Json]) -> None:
        name = f"{self.namespace}.{self.name}" if self.namespace else self.name
        add_to_assistant_turn(messages, call=past_call(self.call_id, name, self.arguments))


class OutputItem(Object):
    type: Literal["function_call_output"]
    call_id: str
    output: Text = ""

    def add_to(self, messages: list[Json]) -> None:
        messages.append({"role": "tool", "content": self.output, "tool_call_id": self.call_id})


class ReasoningItem(Object):
    type: Literal["reasoning"]
    content: Annotated[str, text_parts("reasoning_text")] = ""
    summary: Annotated[str, text_parts("summary_text")] = ""

    def add_to(self, messages: list[Json]) -> None:
        if text := self.content or self.summary:
            add_to_assistant_turn(messages, reasoning=text)


_ITEM_TYPES = "message", "function_call", "function_call_output", "reasoning"
Item = Annotated[
    MessageItem | CallItem | OutputItem | ReasoningItem,
    Field(discriminator="type"),
    only_types("items", *_ITEM_TYPES, default="message"),
]


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class FunctionTool(Function):
    type: Literal["function"]


class Namespace(Object):
    """The model sees each tool of a namespace under the name `namespace.tool`."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[Annotated[FunctionTool, only_types("tools", "function")]], TOOL_LIST]


AnyTool = Annotated[
    FunctionTool | Namespace,
    Field(discriminator="type"),
    only_types("tools", "function", "namespace"),
]


class NamedTool(Object):
    name: str


class ToolChoice(Object):
    """A choice is a mode, one tool, or some tools with a mode."""

    type: ChoiceType
    name: str | None = None
    mode: Mode = "auto"
    tools: Annotated[list[NamedTool], TOOL_LIST] = Field(default=[])

    def mode_and_names(self) -> tuple[Mode, list[str | None] | None]:
        if self.type == "function":
            return "required", [self.name]
        if self.type == "allowed_tools":
            return self.mode, [tool.name for tool in self.tools]
        return self.type, None


class TextFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = Field(default=None, alias="schema")


class TextOptions(Object):
    format: TextFormat = TextFormat()


class ReasoningOptions(Object):
    effort: ReasoningEffort | None = None
    max_tokens: ThoughtBudget | None = Field(default=None, exclude=True)


class ResponsesBody(ConversationBody):
    unsupported = UNSUPPORTED | {
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "messages"], ()),
        "background": (False,),
        "truncation": ("disabled",),
        **CHAT_SPELLINGS,
    }

    input: Annotated[list[Item], MESSAGE_LIST, BeforeValidator(_as_items, str | list[Item])]
    instructions: str | None = None
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_output_tokens", "max_tokens")
    )
    n: int = Field(1, ge=1, le=1)
    tools: Annotated[list[AnyTool], TOOL_LIST] = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(from_mode, Mode | ToolChoice)] = ToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, str] = Field({}, max_length=16)
    store: bool = False  # nothing is stored either way

    def conversation(self) -> Conversation:
        if (logprobs := "message.output_text.logprobs") in self.include:
            raise ApiError(400, f"include: {logprobs} is not supported; use a chat", "include")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            item.add_to(messages)
        if not messages:
            raise ApiError(400, "input: it holds no message", "input")
        several = False if self.tool_choice.type == "function" else self.parallel_tool_calls
        offer = offer_tools(
            [*self._functions()], "parameters", *self.tool_choice.mode_and_names(), several
        )
        effort = self.reasoning.effort
        return self._conversation(messages, param="input", tools=offer, reasoning_effort=effort)

    def echoed_fields(self) -> Json:
        choice = self.tool_choice
        is_mode = choice.type not in ("function", "allowed_tools")
        names = {"instructions", "tools", "reasoning", "metadata"}
        names |= self.model_fields_set & {"temperature", "top_p"}
        return self.model_dump(include=names) | {
            "tool_choice": choice.type if is_mode else choice.model_dump(exclude_unset=True),
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "max_output_tokens": self.max_tokens,
        }

    def _thought_budgets(self) -> list[int | None]:
        return [*super()._thought_budgets(), self.reasoning.max_tokens]

    def _functions(self) -> Iterator[Function]:
        for number, tool in enumerate(self.tools):
            if isinstance(tool, Function):
                tool._path = str(number)
                yield tool
            for index, member in enumerate(tool.tools if isinstance(tool, Namespace) else ()):
                function = member.model_copy(update={"name": f"{tool.name}.{member.name}"})
                function._path = f"{number}.tools.{index}"
                yield function

    def _formats(self) -> Iterator[OutputFormat]:
        yield from super()._formats()
        wanted = self.text.format
        if wanted.type == "json_object":
            yield OutputFormat("json", ANY_OBJECT, "text.format")
        elif wanted.type == "json_schema":
            if wanted.json_schema is None:
                raise ApiError(400, "text.format.schema: Field required", "text")
            yield OutputFormat("json", wanted.json_schema, "text.format.schema")
