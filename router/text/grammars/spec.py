"""What a request's grammar must hold."""

from dataclasses import dataclass, field

from router.text.conversation import OutputFormat, ToolOffer
from router.text.markers import THINK_TAGS, ThoughtMarkers
from router.text.parsers.reply_parser import Thought


@dataclass(frozen=True)
class GrammarSpec:
    format: OutputFormat | None
    max_depth: int  # of a schema
    thought: Thought = Thought.NONE
    tools: ToolOffer = field(default_factory=ToolOffer)
    form: str = "Hermes"  # the name of a `ToolForm`'s class
    markers: ThoughtMarkers = THINK_TAGS
    thought_budget: int | None = None  # the most tokens of a thought, after which it is closed

    @property
    def is_needed(self) -> bool:
        return self.holds_answer or self.holds_thought

    @property
    def holds_thought(self) -> bool:
        return self.thought_budget is not None and self.thought is not Thought.NONE

    @property
    def holds_answer(self) -> bool:
        tools = self.tools
        return bool(self.format or tools.must_call or any(t.is_strict for t in tools.callable))

    @property
    def place(self) -> str:
        """The field to blame for a fault that has no more exact place."""
        return self.format.place if self.format else "tools"
