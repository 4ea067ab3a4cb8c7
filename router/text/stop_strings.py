"""Finding stop strings in text that arrives incrementally."""

from collections.abc import Mapping, Sequence
from itertools import compress


class StopStrings:
    """This matcher finds stop strings, and holds back text that may be the start of one.

    `hidden` has the text of the special tokens that a stop string names and the reply leaves out.
    """

    def __init__(
        self,
        stops: Sequence[str] = (),
        hidden: Mapping[int, str] | None = None,
        *,
        include_in_output: bool = False,
    ) -> None:
        self.hidden = hidden or {}
        self.include_in_output = include_in_output
        self.matched: str | None = None
        self.strings = stops
        self._held = ""
        self._is_shown: list[bool] = []  # for each character that is held

    def push(self, new_text: str, hidden_text: str = "", *, may_match: bool, is_last: bool) -> str:
        """Add text, and return what is safe to send. `may_match` is False until `min_tokens`."""
        text, old = self._held + new_text + hidden_text, len(self._held)
        is_shown = self._is_shown + [True] * len(new_text) + [False] * len(hidden_text)
        found = ((text.find(stop, max(0, old - len(stop) + 1)), len(stop)) for stop in self.strings)
        if may_match and (matches := [match for match in found if match[0] >= 0]):
            start, length = min(matches)
            self.matched = text[start : start + length]
            safe = start + length if self.include_in_output else start
        else:
            starts = (i for i in range(len(text)) if self._may_begin_stop(text[i:]))
            safe = len(text) if is_last else next(starts, len(text))
            self._held, self._is_shown = text[safe:], is_shown[safe:]
        return "".join(compress(text[:safe], is_shown))

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self.strings)
