"""Finding stop strings in text that arrives incrementally."""

from collections.abc import Sequence


class StopStrings:
    """This matcher finds stop strings, and holds back text that may be the start of one."""

    def __init__(self, stops: Sequence[str] = (), *, include_in_output: bool = False) -> None:
        self.include_in_output = include_in_output
        self.matched: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, new_text: str, *, may_match: bool, is_last: bool) -> str:
        """Add text, and return what is safe to send. `may_match` is False until `min_tokens`."""
        if not self._stops:
            return new_text
        text, old = self._held + new_text, len(self._held)
        found = ((text.find(stop, max(0, old - len(stop) + 1)), len(stop)) for stop in self._stops)
        if may_match and (matches := [match for match in found if match[0] >= 0]):
            start, length = min(matches)
            self.matched = text[start : start + length]
            return text[: start + length if self.include_in_output else start]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        safe = len(text) if is_last else next(starts, len(text))  # of what may become a match
        self._held = text[safe:]
        return text[:safe]
