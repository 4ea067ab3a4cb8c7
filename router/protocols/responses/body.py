"""The body of a request for a response."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from router.errors import ApiError
from router.protocols.custom_tools import Custom, as_arguments
from router.protocols.formats import ANY_OBJECT, JsonSchema
from router.protocols.generation_body import (
    MESSAGE_LIST,
    ConversationBody,
    ReasoningEffort,
    ThoughtBudget,
)
from router.protocols.parts import Parts, Text, text_of
from router.protocols.schemas import (
    CHAT_SPELLINGS,
    UNSUPPORTED,
    ChatTurn,
    Object,
    only_types,
)
from router.protocols.tools import (
    TOOL_LIST,
    ChoiceType,
    Function,
    Mode,
    ToolName,
    from_mode,
    offer_tools,
)
from router.protocols.turns import ResultFields, Turns
from router.text.conversation import Conversation, Json, OutputFormat


def _end_answered_reply(turns: Turns) -> None:
    """Begin another reply if the last has given its answer. Items do not say where one ends."""
    last = turns.last
    if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        turns.add("assistant", [])


class MessageItem(ChatTurn):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def add_to(self, turns: Turns) -> None:
        if self.role == "assistant":
            _end_answered_reply(turns)
            turns.add_text(text_of(self.content))
        else:
            turns.add(self.role, self.content)


class CallFields(Object):
    call_id: str = ""
    name: str
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class CallItem(CallFields):
    type: Literal["function_call"]
    arguments: str = ""

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.call_id, self.full_name, self.arguments)


class CustomCallItem(CallFields):
    type: Literal["custom_tool_call"]
    input: str = ""

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.call_id, self.full_name, as_arguments(self.input))


class OutputItem(CallFields, ResultFields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    name: str = ""
    output: Parts = Field([])

    def add_to(self, turns: Turns) -> None:
        turns.add_result(self.call_id, self._result_text(self.output), self.full_name)


class ReasoningItem(Object):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def add_to(self, turns: Turns) -> None:
        if text := self.content or self.summary:
            _end_answered_reply(turns)
            turns.add_thought(text)


_ITEM_TYPES = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)
Item = Annotated[
    MessageItem | CallItem | CustomCallItem | OutputItem | ReasoningItem,
    Field(discriminator="type"),
    only_types("items", *_ITEM_TYPES, default="message"),
]


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(Custom):
    type: Literal["custom"]


Member = Annotated[
    FunctionTool | CustomTool,
    Field(discriminator="type"),
    only_types("tools", "function", "custom"),
]


class Namespace(Object):
    """The model sees each tool of a namespace under the name `namespace.tool`."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[Member], TOOL_LIST]


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace,
    Field(discriminator="type"),
    only_types("tools", "function", "custom", "namespace"),
]


def _echo(tool: FunctionTool | CustomTool | Namespace) -> Json:
    if isinstance(tool, Namespace):
        return tool.model_dump(exclude={"tools"}) | {"tools": list(map(_echo, tool.tools))}
    return tool.model_dump(exclude_unset=isinstance(tool, CustomTool))


class NamedTool(Object):
    name: str


class ToolChoice(Object):
    """A choice is a mode, one tool, or some tools with a mode."""

    type: ChoiceType
    name: str | None = None
    mode: Mode = "auto"
    tools: Annotated[list[NamedTool], TOOL_LIST] = Field(default=[])

    def mode_and_names(self) -> tuple[Mode, list[str | None] | None]:
        if self.type == "function" or self.type == "custom":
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
    max_tokens: ThoughtBudget | None = Field(default=None, exclude=True, repr=False)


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
        messages = Turns(self.instructions).read(self.input, "input")
        if not messages:
            raise ApiError(400, "input: it holds no message", "input")
        is_named = self.tool_choice.type in ("function", "custom")
        several = False if is_named else self.parallel_tool_calls
        offer = offer_tools(
            [*self._functions()], "parameters", *self.tool_choice.mode_and_names(), several
        )
        effort = self.reasoning.effort
        return self._conversation(messages, param="input", tools=offer, reasoning_effort=effort)

    def echoed_fields(self) -> Json:
        choice = self.tool_choice
        is_mode = choice.type not in ("function", "custom", "allowed_tools")
        names = {"instructions", "reasoning", "metadata"}
        names |= self.model_fields_set & {"temperature", "top_p"}
        return self.model_dump(include=names) | {
            "tools": [_echo(tool) for tool in self.tools],
            "tool_choice": choice.type if is_mode else choice.model_dump(exclude_unset=True),
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "max_output_tokens": self.max_tokens,
        }

    def _thought_budgets(self) -> list[int | None]:
        return [*super()._thought_budgets(), self.reasoning.max_tokens]

    def custom_tools(self) -> frozenset[str]:
        return frozenset(name for _, name, tool in self._members() if isinstance(tool, CustomTool))

    def _members(self) -> Iterator[tuple[str, str, FunctionTool | CustomTool]]:
        """Yield each tool after its path within `tools` and the name that the model sees."""
        for number, tool in enumerate(self.tools):
            if isinstance(tool, Namespace):
                for index, member in enumerate(tool.tools):
                    yield f"{number}.tools.{index}", f"{tool.name}.{member.name}", member
            else:
                yield str(number), tool.name, tool

    def _functions(self) -> Iterator[Function]:
        for path, name, tool in self._members():
            function = tool.as_function() if isinstance(tool, CustomTool) else tool
            function = function.model_copy(update={"name": name})
            function._path = path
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
