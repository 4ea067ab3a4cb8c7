"""Rendering a conversation with its tools, and finding out how the model will answer it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from router.errors import ApiError
from router.text.chat_template import ChatTemplate
from router.text.conversation import Conversation, Json, ToolOffer
from router.text.history import Ability, MendedChat
from router.text.markers import THINK_TAGS, THOUGHT_MARKERS, ThoughtMarkers
from router.text.parsers.forms import ToolForm
from router.text.parsers.reply_parser import FORMS, Thought
from router.text.probes import PROBE_TOOLS, find_abilities, keeps_texts, sample, shows_texts

# Probes cannot foresee every chat. If a template refuses one or drops some of its text, the chat
# is mended again as if the template lacked each of these sets of abilities in turn.
_RETREATS = (
    Ability(0),
    Ability.TOOLS,
    Ability.SYSTEM,
    Ability.TOOLS | Ability.SYSTEM,
    Ability.TOOLS | Ability.CALLS,
    ~Ability.TURNS,
    ~Ability(0),
)
# Rendering a chat a second time, with tags, is costly. Of a long chat whose prompt shows all its
# texts, only so many first turns are rendered with tags, to check the tools and calls' arguments.
_TAGGED_TURNS = 8
_LONG_CHAT = 2 * _TAGGED_TURNS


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
        known = [each for each in THOUGHT_MARKERS if each.opening in str(template.source)]
        self._may_think = bool(known or reasoning_parser)
        self._markers = known[0] if known else THINK_TAGS
        self._form, self._takes_tools = self._find_form({})
        self._writes_turns = "a-question" in self._probe(sample("user"), ())
        self._abilities = find_abilities(self._probe, ())
        self._abilities_with_tools = find_abilities(self._probe, PROBE_TOOLS)

    @property
    def summary(self) -> str:
        how = "" if self._takes_tools else ", with tools described in the system turn"
        reasoning = f"inside {self._markers.opening}" if self._may_think else "none"
        return f"tool calls: {self._form.name}{how}; reasoning: {reasoning}"

    def render(self, chat: Conversation) -> RenderedChat:
        form, takes_tools, offer = self._form, self._takes_tools, chat.tools
        if chat.variables and offer.declarations:  # a variable may choose another form
            form, takes_tools = self._find_form(chat.variables)
        can = self._abilities_with_tools if takes_tools and offer.declarations else self._abilities
        if takes_tools:
            can |= Ability.TOOLS | Ability.CALLS
        text = self._render_whole(chat, form, can)
        if offer.may_call_several is None:
            # A model that has not learned to call tools may never stop, once it is made to.
            offer = replace(offer, may_call_several=takes_tools or not offer.must_call)
        return RenderedChat(text, form, self._thought(chat, text), offer, self._markers)

    def _render_whole(self, chat: Conversation, form: ToolForm, abilities: Ability) -> str:
        """Render a chat with the least mending under which none of it is lost."""
        variables = dict(chat.variables)
        if effort := chat.reasoning_effort:
            passed_on = {} if effort == "none" else {"reasoning_effort": effort}
            variables = {"enable_thinking": effort != "none"} | passed_on | variables

        def render(can: Ability, messages: list[Json], tools: Sequence[Json]) -> str:
            history = MendedChat(messages, tools, form, can)
            prompt = self._template.render(
                history.turns,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tools=history.tools,
                variables=variables,
            )
            return history.complete(prompt)

        messages, tools = chat.messages, chat.tools.declarations
        if not self._writes_turns:  # the probes failed, so nothing is mended
            return render(~Ability(0), messages, tools)
        refusals, start = list[ApiError](), messages[:_TAGGED_TURNS]
        for can in dict.fromkeys(abilities & ~given_up for given_up in _RETREATS):
            mended, prompt = partial(render, can), ""
            with suppress(ApiError):
                if len(messages) > _LONG_CHAT and keeps_texts(mended, start, tools):
                    prompt = mended(messages, tools)
            try:
                if (prompt and shows_texts(prompt, messages)) or keeps_texts(
                    mended, messages, tools
                ):
                    return prompt or mended(messages, tools)
            except ApiError as refusal:
                refusals.append(refusal)
        problem = "the chat template leaves out a part of this conversation"
        advice = "start the server with another --chat-template"
        raise refusals[0] if refusals else ApiError(400, f"{problem}; {advice}", "messages")

    def _thought(self, chat: Conversation, prompt: str) -> Thought:
        if not self._may_think:
            return Thought.NONE
        opening, closing = self._markers
        if chat.continue_final_message:
            begun = chat.messages[-1]["content"]
            return Thought.OPEN if begun.rfind(opening) > begun.rfind(closing) else Thought.NONE
        if prompt.rstrip().endswith(opening):
            return Thought.OPEN
        return Thought.NONE if prompt.rstrip().endswith(closing) else Thought.OPTIONAL

    def _find_form(self, variables: Mapping[str, Any]) -> tuple[ToolForm, bool]:
        """Return the form of calls, and whether the template itself can write tools in it."""
        prompt = self._probe(sample("user call result"), PROBE_TOOLS, variables)
        reads_tools = "a-description" in prompt and "a-result" in prompt
        turns = "".join(prompt.rpartition("a-question")[2].split())
        allowed = [form for form in FORMS if self._named_form in (None, form.name)]
        found = [form for form in allowed if re.search(form.signature, turns)]
        return (found or allowed)[0], reads_tools and bool(found or self._named_form)

    def _probe(
        self,
        messages: list[Json],
        tools: Sequence[Json],
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        with suppress(ApiError):
            return self._template.render(messages, tools=tools, variables=variables)
        return ""
