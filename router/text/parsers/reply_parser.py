"""Parsing a whole reply: a thought, if there is one, and then text and calls."""

from collections.abc import Mapping

from router.text.conversation import ToolOffer
from router.text.events import Event, ReasoningDelta
from router.text.markers import (
    CHANNEL,
    END,
    HARMONY,
    START,
    THINK_TAGS,
    THOUGHT_MARKERS,
    ThoughtMarkers,
)
from router.text.parsers.answers import AnswerParser
from router.text.parsers.channels import ChannelSplitter
from router.text.parsers.forms import ToolForm
from router.text.parsers.json_calls import (
    DeepSeekV3,
    DeepSeekV31,
    Harmony,
    Hermes,
    KimiK2,
    Llama3Json,
    MistralArgs,
    MistralJson,
)
from router.text.parsers.thoughts import Thought, ThoughtSplitter
from router.text.parsers.xml_calls import DeepSeekV32, Glm45, Glm47, MiniMaxM2, Qwen3Xml

__all__ = ["FORMS", "ReplyParser", "Thought", "find_markers"]

FORMS: tuple[ToolForm, ...] = (
    *(Hermes(), Qwen3Xml(), MistralJson(), MistralArgs(), Llama3Json()),
    *(DeepSeekV3(), DeepSeekV31(), DeepSeekV32(), KimiK2()),
    *(Glm45(), Glm47(), MiniMaxM2(), Harmony()),
)


def find_markers(special: Mapping[int, str]) -> set[int]:
    """Return those of a vocabulary's special tokens that parsers and grammars take as text."""
    texts = [marker for pair in THOUGHT_MARKERS for marker in pair]
    for form in FORMS:
        texts += form.write([{"name": "", "arguments": {"": ""}}]), *form.unmarked_starts
    if CHANNEL in special.values():  # without it, END is the end of a turn, as for Phi
        texts += START, END
    framing = "\0".join(texts)
    return {token for token, name in special.items() if name in framing}


class ReplyParser:
    """A reply parser turns one choice's text into events. Only framing is left out of them.

    Framing is the markers, the line breaks beside a thought's, and white space beside a call.
    A caller that has stop strings drives the two stages itself, and looks for those between them.
    """

    def __init__(
        self,
        thought: Thought,
        form: ToolForm,
        offer: ToolOffer,
        has_format: bool = False,
        markers: ThoughtMarkers = THINK_TAGS,
    ) -> None:
        self.answer = answer = AnswerParser(form, offer, has_format)
        self.thought = (
            ChannelSplitter(thought is not Thought.NONE, has_format, answer.may_call)
            if markers == HARMONY
            else ThoughtSplitter(thought, markers, answer.call_starts, answer.find_last_calls)
        )

    @property
    def num_calls(self) -> int:
        return self.answer.num_calls

    def push(self, text: str, is_last: bool) -> list[Event]:
        reasoning, text = self.thought.push(text, is_last)
        events = self.answer.push(text, is_last)
        return [ReasoningDelta(reasoning), *events] if reasoning else events
