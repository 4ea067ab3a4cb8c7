"""The body of a chat completion."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, model_validator

from router.errors import ApiError
from router.protocols.generation_body import (
    MESSAGE_LIST,
    ConversationBody,
    ConversationFields,
    NumLogprobs,
    ReasoningEffort,
)
from router.protocols.schemas import UNSUPPORTED, ChatTurn, Object, only_types, text_parts
from router.protocols.tools import (
    TOOL_LIST,
    ChoiceType,
    Function,
    Mode,
    from_mode,
    offer_tools,
    past_call,
)
from router.text.conversation import Conversation, Json, ToolOffer


class PastFunction(Object):
    name: str
    arguments: str | Json = ""


class PastCall(Object):
    id: str = ""
    function: PastFunction


class Message(ChatTurn):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, text_parts("text")]
    tool_calls: list[Annotated[PastCall, only_types("calls", "function", default="function")]] = (
        Field([], fail_fast=True)
    )
    tool_call_id: str = ""
    function_call: Json | None = None

    @model_validator(mode="after")
    def _check_tool_fields(self) -> Self:
        if self.function_call:
            raise ValueError("function_call is not supported; use tool_calls")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message may have tool_calls")
        if self.role == "tool" and "tool_call_id" not in self.model_fields_set:
            raise ValueError("a tool's message needs a tool_call_id")
        return self

    def for_template(self) -> Json:
        """Leave out empty tool fields, since a template may test only for their presence."""
        message = {"role": self.role, "content": self.content, **(self.model_extra or {})}
        if isinstance(message.get("reasoning"), str):
            message.setdefault("reasoning_content", message["reasoning"])
        if self.role == "tool":
            message["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            message["tool_calls"] = [
                past_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ]
        return message


class ChatTool(Object):
    function: Function
    _given: Json  # a template writes it out, so its keys and their order matter

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_given(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        tool._given = data
        return tool


class Named(Object):
    name: str


class NamedTool(Object):
    function: Named


class AllowedTools(Object):
    mode: Mode
    tools: Annotated[list[NamedTool], TOOL_LIST] = Field(min_length=1)


class ToolChoice(Object):
    """A choice is a mode, one tool, or some tools with a mode."""

    type: ChoiceType = "function"
    function: Named | None = None
    allowed_tools: AllowedTools | None = None

    def mode_and_names(self) -> tuple[Mode, list[str] | None]:
        if self.type == "function" and self.function:
            return "required", [self.function.name]
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return allowed.mode, [tool.function.name for tool in allowed.tools]
        if self.type == "function" or self.type == "allowed_tools":
            raise ApiError(400, f"tool_choice.{self.type}: Field required", "tool_choice")
        return self.type, None


Messages = Annotated[list[Message], MESSAGE_LIST]
Tools = list[Annotated[ChatTool, only_types("tools", "function", default="function")]]


class ChatFields(ConversationFields):
    """These fields decide a chat's prompt, so /tokenize takes them too."""

    tools: Annotated[Tools, TOOL_LIST, BeforeValidator(lambda v: [] if v == "" else v)] = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(from_mode, Mode | ToolChoice)] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None

    def _chat(self, messages: list[Message]) -> Conversation:
        return self._conversation(
            [message.for_template() for message in messages],
            tools=self._offer(),
            reasoning_effort=self.reasoning_effort,
        )

    def _offer(self) -> ToolOffer:
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        mode, names = choice.mode_and_names() if choice else ("auto", None)
        several = False if choice and choice.type == "function" else self.parallel_tool_calls
        offer = offer_tools(functions, "function.parameters", mode, names, several)
        return replace(offer, declarations=[tool._given for tool in self.tools])


class ChatBody(ConversationBody, ChatFields):
    unsupported = UNSUPPORTED | {"echo": (False,)}

    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def conversation(self) -> Conversation:
        return self._chat(self.messages)

    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None
