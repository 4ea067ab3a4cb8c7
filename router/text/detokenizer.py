"""Incremental detokenizing, in which text that was sent never has to be taken back."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what an incomplete character decodes to
_CONTEXT = 4  # this many tokens can affect the next one's text, as a character has up to 4 bytes
_MAX_PENDING = 256  # each push decodes all pending tokens; real text never holds back so many


class Detokenizer:
    """A detokenizer turns tokens into text one at a time, and never splits a character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], context: Sequence[int]) -> None:
        self._decode = decode
        # Some decoders garble a whole run of bytes that begins inside a character.
        tails = [list(context[-length:]) for length in range(_CONTEXT, 2 * _CONTEXT)]
        self._context = next((tail for tail in tails if decode(tail)[:1] != INCOMPLETE), tails[0])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.flush()
        if (not text or text.endswith(INCOMPLETE)) and len(self._pending) < _MAX_PENDING:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """Return the text that is being held back."""
        known, text = self._decode(self._context), self._decode(self._context + self._pending)
        # A context that ends inside a character decodes differently once that is complete.
        return text[len(known if text.startswith(known) else known.rstrip(INCOMPLETE)) :]
