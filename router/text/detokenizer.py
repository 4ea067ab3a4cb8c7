"""From a stream of tokens to pieces of text that never have to be taken back."""

from collections.abc import Callable, Sequence

BROKEN = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
_CONTEXT = 4  # tokens that can bear on how the next one is spelled: a character's bytes
_MOST_PENDING = 256  # each push decodes them all, and text is never broken for this long


class Detokenizer:
    """Never splits a character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], context: Sequence[int]) -> None:
        self._decode = decode
        # Some decoders garble a whole run of bytes that begins inside a character.
        tails = [list(context[-length:]) for length in range(_CONTEXT, 2 * _CONTEXT)]
        self._context = next((tail for tail in tails if decode(tail)[:1] != BROKEN), tails[0])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        piece = self.flush()
        if (not piece or piece.endswith(BROKEN)) and len(self._pending) < _MOST_PENDING:
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def flush(self) -> str:
        """The text that is being held back."""
        known, text = self._decode(self._context), self._decode(self._context + self._pending)
        # A context that ends inside a character is spelled differently once that is complete.
        return text[len(known if text.startswith(known) else known.rstrip(BROKEN)) :]
