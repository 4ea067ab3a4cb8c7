"""Incremental detokenizing, in which text that was sent never has to be taken back."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what an incomplete character decodes to
_CONTEXT = 4  # this many tokens can affect the next one's text, as a character has up to 4 bytes
_MAX_PENDING = 256  # each push decodes all pending tokens; real text never holds back so many


class Detokenizer:
    """A detokenizer turns tokens into text one at a time, and never splits a character.

    After whole characters, a token that is whole characters itself always adds the same text. All
    detokenizers of one `decode` may share the `known` texts of such tokens.
    """

    __slots__ = "_context", "_decode", "_is_whole", "_known", "_pending"

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        context: Sequence[int],
        known: dict[int, str] | None = None,
    ) -> None:
        self._decode, self._known = decode, {} if known is None else known
        self._is_whole = False  # whether text has been sent, all of it, and in whole characters
        # Some decoders garble a whole run of bytes that begins inside a character.
        tails = [list(context[-length:]) for length in range(_CONTEXT, 2 * _CONTEXT)]
        self._context = next((tail for tail in tails if decode(tail)[:1] != INCOMPLETE), tails[0])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        if self._is_whole and (text := self._known.get(token)):
            self._context = [token]
            return text
        self._pending.append(token)
        text, was_whole = self.flush(), self._is_whole
        self._is_whole = bool(text) and not text.endswith(INCOMPLETE)
        if not self._is_whole and len(self._pending) < _MAX_PENDING:
            return ""
        if was_whole and INCOMPLETE not in text:
            self._known[token] = text
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """Return the text that is being held back."""
        known, text = self._decode(self._context), self._decode(self._context + self._pending)
        # A context that ends inside a character decodes differently once that is complete.
        return text[len(known if text.startswith(known) else known.rstrip(INCOMPLETE)) :]
