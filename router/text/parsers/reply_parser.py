"""Parsing a whole reply: a thought, if there is one, and then text and calls."""

from router.text.conversation import ToolOffer
from router.text.events import Event, ReasoningDelta
from router.text.markers import THINK_TAGS, ThoughtMarkers
from router.text.parsers.answers import AnswerParser
from router.text.parsers.forms import ToolForm
from router.text.parsers.json_calls import Hermes, Llama3Json, MistralArgs, MistralJson
from router.text.parsers.thoughts import Thought, ThoughtSplitter
from router.text.parsers.xml_calls import Qwen3Xml

__all__ = ["FORMS", "ReplyParser", "Thought"]

FORMS = Hermes(), Qwen3Xml(), MistralJson(), MistralArgs(), Llama3Json()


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
        self.thought = ThoughtSplitter(thought, markers, answer.call_starts, answer.find_last_calls)

    @property
    def num_calls(self) -> int:
        return self.answer.num_calls

    def push(self, text: str, is_last: bool) -> list[Event]:
        reasoning, text = self.thought.push(text, is_last)
        events = self.answer.push(text, is_last)
        return [ReasoningDelta(reasoning), *events] if reasoning else events
