"""The body of a chat completion."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    model_validator,
)

from router.errors import ApiError
from router.protocols.bodies.custom_tools import Custom, as_arguments
from router.protocols.bodies.generation_body import (
    MESSAGE_LIST,
    ConversationBody,
    ConversationFields,
    NumLogprobs,
    ReasoningEffort,
)
from router.protocols.bodies.parts import Parts, text_of
from router.protocols.bodies.schemas import UNSUPPORTED, ChatTurn, Object, type_of
from router.protocols.bodies.tools import (
    TOOL_LIST,
    ChoiceType,
    Function,
    Mode,
    from_mode,
    offer_tools,
)
from router.protocols.bodies.turns import ResultFields, Turns
from router.text.conversation import Conversation, Json, ToolOffer


class PastFunction(Object):
    name: str
    arguments: str | Json = ""


class PastInput(Object):
    name: str
    input: str = ""


class PastCall(Object):
    id: str = ""
    function: PastFunction


class PastCustomCall(Object):
    id: str = ""
    custom: PastInput

    @property
    def function(self) -> PastFunction:
        return PastFunction(name=self.custom.name, arguments=as_arguments(self.custom.input))


def _function_or_custom(noun: str, function: type[Object], custom: type[Object]) -> PlainValidator:
    """Return a validator that picks a schema by `type`, which a function may leave out."""

    def validate(value: Any) -> Object:
        kind = type_of(value, noun, ("function", "custom"), "function")
        return (custom if kind == "custom" else function).model_validate(value)

    return PlainValidator(validate, function | custom)


class Message(ChatTurn, ResultFields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts
    tool_calls: list[
        Annotated[PastCall | PastCustomCall, _function_or_custom("calls", PastCall, PastCustomCall)]
    ] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str = ""
    function_call: Json | None = None

    @model_validator(mode="after")
    def _check_tool_fields(self) -> Self:
        if self.function_call:
            raise ValueError("function_call is not supported; use tool_calls")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message may have tool_calls")
        return self

    def add_to(self, turns: Turns) -> None:
        """Add the turn with its unknown fields, since a template may read them."""
        extra = self.model_extra or {}
        if self.role == "tool":
            turns.add_result(
                self.tool_call_id, self._result_text(self.content, turns), extra.get("name", "")
            )
        elif self.role == "assistant":
            self._add_reply(turns, extra)
        else:
            turns.add(self.role, self.content)
        turns.last.update(extra | turns.last)

    def _add_reply(self, turns: Turns, extra: Json) -> None:
        """Add a past reply. Mistral's clients send its thought as a part."""
        turns.add("assistant", [part for part in self.content if part["type"] != "thinking"])
        thoughts = [text_of(p.get("thinking", "")) for p in self.content if p["type"] == "thinking"]
        if isinstance(thought := extra.get("reasoning_content") or extra.get("reasoning"), str):
            thoughts = [thought]
        turns.add_thought("\n".join(thoughts))
        if not turns.last["content"] and isinstance(refusal := extra.get("refusal"), str):
            turns.add_text(refusal)
        for call in self.tool_calls:
            turns.add_call(call.id, call.function.name, call.function.arguments)


class ChatTool(Object):
    function: Function
    _given: Json  # a template writes it out, so its keys and their order matter

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_given(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        tool._given = data | {"type": "function"}
        return tool

    @property
    def declaration(self) -> Json:
        return self._given


class CustomTool(Object):
    custom: Custom

    @property
    def function(self) -> Function:
        return self.custom.as_function()

    @property
    def declaration(self) -> Json:
        return self.function.declaration


class Named(Object):
    name: str


class NamedTool(Object):
    function: Named = Field(validation_alias=AliasChoices("function", "custom"))


class AllowedTools(Object):
    mode: Mode
    tools: Annotated[list[NamedTool], TOOL_LIST] = Field(min_length=1)


class ToolChoice(Object):
    """A choice is a mode, one tool, or some tools with a mode."""

    type: ChoiceType = "function"
    function: Named | None = None
    custom: Named | None = None
    allowed_tools: AllowedTools | None = None

    def mode_and_names(self) -> tuple[Mode, list[str] | None]:
        if self.type in ("function", "custom") and (named := getattr(self, self.type)):
            return "required", [named.name]
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return allowed.mode, [tool.function.name for tool in allowed.tools]
        if self.type == "function" or self.type == "custom" or self.type == "allowed_tools":
            raise ApiError(400, f"tool_choice.{self.type}: Field required", "tool_choice")
        return self.type, None


Messages = Annotated[list[Message], MESSAGE_LIST]
Tools = list[Annotated[ChatTool | CustomTool, _function_or_custom("tools", ChatTool, CustomTool)]]


class ChatFields(ConversationFields):
    """These fields decide a chat's prompt, so /tokenize takes them too."""

    tools: Annotated[Tools, TOOL_LIST, BeforeValidator(lambda v: [] if v == "" else v)] = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(from_mode, Mode | ToolChoice)] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None

    def _chat(self, messages: list[Message], can_see: bool) -> Conversation:
        return self._conversation(
            Turns(can_see=can_see).read(messages, "messages"),
            tools=self._offer(),
            reasoning_effort=self.reasoning_effort,
        )

    def _offer(self) -> ToolOffer:
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        mode, names = choice.mode_and_names() if choice else ("auto", None)
        several = (
            False if choice and choice.type in ("function", "custom") else self.parallel_tool_calls
        )
        offer = offer_tools(functions, "function.parameters", mode, names, several)
        return replace(offer, declarations=[tool.declaration for tool in self.tools])


class ChatBody(ConversationBody, ChatFields):
    reply_id_prefix: ClassVar[str] = "chatcmpl-"
    unsupported = UNSUPPORTED | {"echo": (False,)}

    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def conversation(self, can_see: bool = False) -> Conversation:
        return self._chat(self.messages, can_see)

    def custom_tools(self) -> frozenset[str]:
        return frozenset(tool.custom.name for tool in self.tools if isinstance(tool, CustomTool))

    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None
