"""Rendering a conversation with its tools, and finding out how the model will answer it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from router.errors import ApiError
from router.text import history
from router.text.chat_template import ChatTemplate
from router.text.conversation import Conversation, Json, ToolOffer
from router.text.markers import END_THINK, THINK, THINK_TAGS, ThoughtMarkers
from router.text.parsers.forms import ToolForm
from router.text.parsers.reply_parser import FORMS, Thought

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}}
_FUNCTION = {"name": "probe", "description": "a-description", "parameters": _PARAMETERS}
_CALL = {"name": "probe", "arguments": {"key": "value"}}
_QUESTION = {"role": "user", "content": "a-question"}
_RULE = {"role": "system", "content": "a-rule"}
_ROUND_TRIP: list[Json] = [
    _QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "123456789", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "123456789", "name": "probe", "content": "a-result"},
]


class RenderedChat(NamedTuple):
    text: str
    form: ToolForm
    thought: Thought
    tools: ToolOffer
    markers: ThoughtMarkers = THINK_TAGS


class ChatRenderer:
    """A chat renderer learns from probes what its template can do, and makes up for the rest."""

    def __init__(
        self, template: ChatTemplate, tool_call_parser: str | None, reasoning_parser: str | None
    ) -> None:
        self._template = template
        self._named_form = "qwen3_xml" if tool_call_parser == "qwen3_coder" else tool_call_parser
        self._always_splits = reasoning_parser is not None
        self._may_think = self._always_splits or THINK in str(template.source)
        self._has_system_role = "a-rule" in self._probe([_RULE, _QUESTION])
        later = self._probe([_RULE, _RULE | {"content": "a-second-rule"}, _QUESTION])
        self._has_one_system_turn = self._has_system_role and "a-second-rule" not in later
        self._form, self._takes_tools = self._find_form({})

    @property
    def summary(self) -> str:
        how = "" if self._takes_tools else ", with tools described in the system turn"
        reasoning = f"inside {THINK}" if self._may_think else "none"
        return f"tool calls: {self._form.name}{how}; reasoning: {reasoning}"

    def render(self, chat: Conversation) -> RenderedChat:
        variables = dict(chat.variables)
        if effort := chat.reasoning_effort:
            passed_on = {} if effort == "none" else {"reasoning_effort": effort}
            variables = {"enable_thinking": effort != "none"} | passed_on | variables
        form, takes_tools = self._form, self._takes_tools
        if chat.variables and chat.tools.declarations:  # a variable may choose another form
            form, takes_tools = self._find_form(chat.variables)

        def attempt(messages: list[Json]) -> str:
            messages, tools = history.with_system_role(messages), chat.tools.declarations
            if takes_tools:
                messages = history.with_template_ids(messages, form)
            else:
                messages = history.with_tools_as_text(messages, tools, form, self._has_system_role)
            return self._template.render(
                messages,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tools=tools if takes_tools else (),
                variables=variables,
            )

        messages = chat.messages
        if self._has_one_system_turn:  # it may drop the others without a word
            messages = history.with_one_system_turn(messages)
        if takes_tools and form.separator is None:
            messages = history.with_one_call_a_turn(messages)
        try:
            text = attempt(messages)
        except ApiError:
            if (joined := history.with_one_system_turn(messages)) is messages:
                raise
            text = attempt(joined)
        offer = chat.tools
        if offer.may_call_several is None:
            # A model that has not learned to call tools may never stop, once it is made to.
            offer = replace(offer, may_call_several=takes_tools or not offer.must_call)
        return RenderedChat(text, form, self._thought(chat, text), offer)

    def _thought(self, chat: Conversation, prompt: str) -> Thought:
        if not (self._may_think and (chat.splits_reasoning or self._always_splits)):
            return Thought.NONE
        if chat.continue_final_message:
            begun = chat.messages[-1]["content"]
            return Thought.OPEN if begun.rfind(THINK) > begun.rfind(END_THINK) else Thought.NONE
        if prompt.rstrip().endswith(THINK):
            return Thought.OPEN
        return Thought.NONE if prompt.rstrip().endswith(END_THINK) else Thought.OPTIONAL

    def _find_form(self, variables: Mapping[str, Any]) -> tuple[ToolForm, bool]:
        """Return the form of calls, and whether the template itself can write tools in it."""
        prompt = self._probe(_ROUND_TRIP, [{"type": "function", "function": _FUNCTION}], variables)
        reads_tools = "a-description" in prompt and "a-result" in prompt
        turns = "".join(prompt.rpartition("a-question")[2].split())
        allowed = [form for form in FORMS if self._named_form in (None, form.name)]
        found = [form for form in allowed if re.search(form.signature, turns)]
        return (found or allowed)[0], reads_tools and bool(found or self._named_form)

    def _probe(
        self,
        messages: list[Json],
        tools: Sequence[Json] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        with suppress(ApiError):
            return self._template.render(messages, tools=tools, variables=variables)
        return ""
