"""The body of a request for a response."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec.json import encode
from pydantic import AliasChoices, BeforeValidator, Field, PrivateAttr, TypeAdapter

from router.errors import ApiError, refusal
from router.protocols.bodies.custom_tools import Custom, as_arguments
from router.protocols.bodies.formats import ANY_OBJECT, JsonSchema
from router.protocols.bodies.generation_body import (
    MAX_MESSAGES,
    ConversationBody,
    ReasoningEffort,
    ThoughtBudget,
)
from router.protocols.bodies.json_text import parse_json
from router.protocols.bodies.parts import Parts, Text, image_source, text_of
from router.protocols.bodies.schemas import (
    CHAT_SPELLINGS,
    UNSUPPORTED,
    ChatTurn,
    Object,
    References,
    only_types,
)
from router.protocols.bodies.tools import (
    TOOL_LIST,
    ChoiceType,
    Function,
    Mode,
    ToolName,
    from_mode,
    offer_tools,
)
from router.protocols.bodies.turns import ResultFields, Turns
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
        turns.add_result(self.call_id, self._result_text(self.output, turns), self.full_name)


class ReasoningItem(Object):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def add_to(self, turns: Turns) -> None:
        if text := self.content or self.summary:
            _end_answered_reply(turns)
            turns.add_thought(text)


StoredId = Annotated[str, Field(max_length=256)]


class ItemReference(Object):
    type: Literal["item_reference"]
    id: StoredId

    def add_to(self, turns: Turns) -> None:
        raise AssertionError("a body is expanded before it is read")


def _type_bare_id(given: Any) -> Any:
    """Read an item that has nothing but an id as a reference."""
    is_bare = isinstance(given, dict) and all(given[key] is None for key in given if key != "id")
    return given | {"type": "item_reference"} if is_bare and "id" in given else given


_ITEM_TYPES = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "item_reference"),
)
Item = Annotated[
    MessageItem | CallItem | CustomCallItem | OutputItem | ReasoningItem | ItemReference,
    Field(discriminator="type"),
    only_types("items", *_ITEM_TYPES, default="message"),
    BeforeValidator(_type_bare_id),
]
_ITEMS = TypeAdapter(list[Item])


def _stored_form(item: Item, can_see: bool = False) -> bytes:
    """Encode only what the model reads of an item, so equal turns are equal bytes."""
    fields = {name: getattr(item, name) for name in type(item).model_fields}
    parts = {name: value for name, value in fields.items() if isinstance(value, list)}
    texts = (name for name in parts if not (can_see and any(map(image_source, parts[name]))))
    return encode(fields | {name: text_of(parts[name], is_from_tool=True) for name in texts})


def stored_output(output: list[Json]) -> dict[str, bytes]:
    """Return a response's output as items of a later input, by their ids."""
    items = map(_stored_form, _ITEMS.validate_python(output))
    return dict(zip((item["id"] for item in output), items, strict=True))


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(Custom):
    type: Literal["custom"]


NamespacedTool = Annotated[
    FunctionTool | CustomTool,
    Field(discriminator="type"),
    only_types("tools", "function", "custom"),
]


class ToolNamespace(Object):
    """The model sees each tool of a namespace under the name `namespace.tool`."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[NamespacedTool], TOOL_LIST]


AnyTool = Annotated[
    FunctionTool | CustomTool | ToolNamespace,
    Field(discriminator="type"),
    only_types("tools", "function", "custom", "namespace"),
]


def _echo(tool: FunctionTool | CustomTool | ToolNamespace) -> Json:
    if isinstance(tool, ToolNamespace):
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
    reply_id_prefix: ClassVar[str] = "resp_"
    unsupported = UNSUPPORTED | {
        **dict.fromkeys(["conversation", "prompt", "messages"], ()),
        "background": (False,),
        "truncation": ("disabled",),
        **CHAT_SPELLINGS,
    }

    input: Annotated[
        list[Item],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, str | list[Item]),
    ]
    previous_response_id: StoredId | None = None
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
    store: bool = True
    _history: list[Item] = PrivateAttr([])  # of the previous response, with its output

    def references(self) -> References | None:
        ids = [item.id for item in self.input if isinstance(item, ItemReference)]
        previous = self.previous_response_id
        return References(previous, ids) if ids or previous is not None else None

    def expand(self, stored: list[bytes]) -> None:
        places = [at for at, item in enumerate(self.input) if isinstance(item, ItemReference)]
        if len(stored) - len(places) + len(self.input) > MAX_MESSAGES:
            problem = f"it has more than the limit of {MAX_MESSAGES} items"
            raise refusal(f"input: with the history of the previous response, {problem}")
        items = _ITEMS.validate_python(parse_json(b"[%s]" % b",".join(stored)))
        for place in reversed(places):
            self.input[place] = items.pop()
        self._history = items

    def items_to_store(self, can_see: bool) -> list[bytes] | None:
        items = *self._history, *self.input
        return [_stored_form(item, can_see) for item in items] if self.store else None

    def conversation(self, can_see: bool = False) -> Conversation:
        if (logprobs := "message.output_text.logprobs") in self.include:
            raise ApiError(400, f"include: {logprobs} is not supported; use a chat", "include")
        turns = Turns(self.instructions, can_see)
        turns.read(self._history, "previous_response_id")
        turns.read(self.input, "input")
        if not (turns.messages and (self.input or self._history)):
            raise ApiError(400, "input: it holds no message", "input")
        is_named = self.tool_choice.type in ("function", "custom")
        several = False if is_named else self.parallel_tool_calls
        mode, names = self.tool_choice.mode_and_names()
        offer = offer_tools([*self._functions()], "parameters", mode, names, several)
        effort = self.reasoning.effort
        return self._conversation(turns, param="input", tools=offer, reasoning_effort=effort)

    def echoed_fields(self) -> Json:
        choice = self.tool_choice
        is_mode = choice.type not in ("function", "custom", "allowed_tools")
        names = {"instructions", "reasoning", "metadata", "previous_response_id"}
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
            if isinstance(tool, ToolNamespace):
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
