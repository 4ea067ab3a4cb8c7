"""Rendering a conversation with its tools, and finding out how the model will answer it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from router.errors import ApiError
from router.text.conversation import Conversation, Json, ToolOffer
from router.text.markers import HARMONY, THINK_BRACKETS, THINK_TAGS, THOUGHT_MARKERS, ThoughtMarkers
from router.text.parsers.forms import ToolForm
from router.text.parsers.json_calls import Harmony
from router.text.parsers.reply_parser import FORMS, Thought
from router.text.templates.chat_template import ChatTemplate
from router.text.templates.history import Ability, MendedChat
from router.text.templates.probes import (
    PROBE_CALL,
    PROBE_TOOLS,
    find_abilities,
    keeps_texts,
    sample,
    shows_texts,
)
from stage.api import SetupError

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
        named = THINK_BRACKETS if reasoning_parser == "mistral" else THINK_TAGS
        self._may_think, self._markers = bool(known or reasoning_parser), [*known, named][0]
        is_named_harmony = tool_call_parser == Harmony.name or reasoning_parser == "openai_gptoss"
        if is_named_harmony or HARMONY.opening in str(template.source):
            if tool_call_parser not in (None, Harmony.name):
                problem = f"--tool-call-parser {tool_call_parser} cannot read Harmony's messages"
                raise SetupError(f"{problem}; leave it out, or give {Harmony.name}")
            self._named_form, self._may_think, self._markers = Harmony.name, True, HARMONY
        self.form, self._native = self._find_form({})
        self._writes_turns = "a-question" in self._probe(sample("user"), ())
        self._abilities = find_abilities(self._probe, ())
        self._abilities_with_tools = find_abilities(self._probe, PROBE_TOOLS)

    @property
    def summary(self) -> str:
        how = "" if Ability.TOOLS in self._native else ", with tools described in the system turn"
        reasoning = f"inside {self._markers.opening}" if self._may_think else "none"
        return f"tool calls: {self.form.name}{how}; reasoning: {reasoning}"

    def render(self, chat: Conversation) -> RenderedChat:
        form, native, offer = self.form, self._native, chat.tools
        if chat.variables and offer.declarations:  # a variable may choose another form
            form, native = self._find_form(chat.variables)
        has_tools = Ability.TOOLS in native and offer.declarations
        can = native | (self._abilities_with_tools if has_tools else self._abilities)
        text = self._render_whole(chat, form, can)
        if offer.may_call_several is None:
            # A model that has not learned to call tools may never stop, once it is made to.
            offer = replace(offer, may_call_several=bool(native) or not offer.must_call)
        return RenderedChat(text, form, self._thought(chat, text), offer, self._markers)

    def generation_prompt(self, chat: Conversation) -> str:
        """Return the text with which the template begins a reply, and may not write it later."""
        with suppress(ApiError):
            render = partial(self._template.render, sample("user"), variables=_variables(chat))
            whole = render(add_generation_prompt=chat.add_generation_prompt)
            pairs = enumerate(zip(whole, render(add_generation_prompt=False) + "\0", strict=False))
            return next((whole[at:] for at, (ours, theirs) in pairs if ours != theirs), "")
        return ""

    def _render_whole(self, chat: Conversation, form: ToolForm, abilities: Ability) -> str:
        """Render a chat with the least mending under which none of it is lost."""
        variables = _variables(chat)

        def render(can: Ability, messages: list[Json], tools: Sequence[Json]) -> str:
            history = MendedChat(messages, tools, form, can)
            prompt = self._template.render(
                history.turns,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tools=history.tools,
                variables=variables,
                has_images=bool(chat.images),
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

    def _find_form(self, variables: Mapping[str, Any]) -> tuple[ToolForm, Ability]:
        """Return the form of calls, and which of `TOOLS` and `CALLS` the template has in it."""
        prompt = self._probe(sample("user call result"), PROBE_TOOLS, variables)
        turns = prompt.rpartition("a-question")[2]
        allowed = [form for form in FORMS if self._named_form in (None, form.name)]
        form = max(allowed, key=lambda form: form.match(turns, PROBE_CALL))
        tools = Ability.TOOLS if "a-description" in prompt else Ability(0)
        is_known = form.match(turns, PROBE_CALL) or (self._named_form and tools)
        return form, tools | Ability.CALLS if is_known and "a-result" in prompt else Ability(0)

    def _probe(
        self,
        messages: list[Json],
        tools: Sequence[Json],
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        with suppress(ApiError):
            return self._template.render(messages, tools=tools, variables=variables)
        return ""


def _variables(chat: Conversation) -> dict[str, Any]:
    variables = dict(chat.variables)
    if effort := chat.reasoning_effort:
        passed_on = {} if effort == "none" else {"reasoning_effort": effort}
        variables = {"enable_thinking": effort != "none"} | passed_on | variables
    if "enable_thinking" in variables:  # DeepSeek's and Kimi's templates have another name
        variables.setdefault("thinking", variables["enable_thinking"])
    return variables
