"""Closing a thought when it has spent its budget of tokens."""

import codecs
import json
from dataclasses import dataclass, replace
from typing import Self

from llguidance import LLTokenizer

from router.text.markers import ThoughtMarkers

_BUDGET = "%budget "


@dataclass(frozen=True)
class ThoughtBudget:
    """This is what is left of a thought's budget. It is immutable, so drafts need no undoing."""

    markers: ThoughtMarkers
    tokens_left: int
    is_open: bool  # False while the reply may yet begin a thought
    tail: bytes = b""  # the end of the text, which may hold a part of a marker

    @property
    def is_spent(self) -> bool:
        return self.is_open and self.tokens_left <= 0

    def after(self, text: bytes) -> Self | None:
        """Return the state after a token's text, or None if no thought is left to close."""
        opening, closing = (marker.encode() for marker in self.markers)
        tail, is_open = self.tail + text, self.is_open
        if not is_open:
            tail = tail.lstrip()
            if is_open := tail.startswith(opening):
                tail = tail.removeprefix(opening)
            elif not opening.startswith(tail):
                return None
        if closing in tail:
            return None
        tail = tail[-max(len(opening), len(closing), 4) :]
        return replace(self, tokens_left=self.tokens_left - 1, is_open=is_open, tail=tail)

    def closing_tokens(self, vocabulary: LLTokenizer) -> list[int]:
        """Return the tokens that finish a broken character, or else the closing marker's next."""
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        text, marker = decoder.decode(self.tail), self.markers.closing
        if decoder.getstate()[0]:
            endings = (vocabulary.tokenize_bytes(bytes([byte])) for byte in range(0x80, 0xC0))
            if tokens := [each[0] for each in endings if len(each) == 1]:
                return tokens
        written = max(size for size in range(len(marker)) if text.endswith(marker[:size]))
        return vocabulary.greedy_tokenize(marker[written:])[:1]


def pack(grammar: str, budget: ThoughtBudget | None) -> str:
    """Return what a request carries: a line for the budget, then llguidance's grammar or ""."""
    if budget is None:
        return grammar
    return f"{_BUDGET}{json.dumps([budget.markers, budget.tokens_left, budget.is_open])}\n{grammar}"


def unpack(packed: str) -> tuple[str, ThoughtBudget | None]:
    if not packed.startswith(_BUDGET):
        return packed, None
    budget, _, grammar = packed.removeprefix(_BUDGET).partition("\n")
    (opening, closing), tokens_left, is_open = json.loads(budget)
    return grammar, ThoughtBudget(ThoughtMarkers(opening, closing), tokens_left, is_open)
