"""Finding stop strings in text that arrives a piece at a time."""

from collections.abc import Sequence


class StopStrings:
    """Holds back whatever may turn out to be the start of one."""

    def __init__(self, stops: Sequence[str] = (), *, is_included: bool = False) -> None:
        self.is_included = is_included  # whether the text keeps what ended it
        self.has_matched = False
        self._stops = stops
        self._held = ""

    def push(self, new: str, *, may_match: bool, is_last: bool) -> str:
        """The text that is safe to send. A match must end in `new`."""
        if not self._stops:
            return new
        text, old = self._held + new, len(self._held)
        found = ((text.find(stop, max(0, old - len(stop) + 1)), len(stop)) for stop in self._stops)
        if may_match and (matches := [match for match in found if match[0] >= 0]):
            start, length = min(matches)
            self.has_matched = True
            return text[: start + length if self.is_included else start]
        doubtful = (at for at in range(len(text)) if self._may_begin_with(text[at:]))
        safe = len(text) if is_last else next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]

    def _may_begin_with(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
