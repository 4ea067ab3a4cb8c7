"""Text to tokens, and tokens back to text."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from router.errors import ApiError
from stage.api import SetupError

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
_CONTEXT = 4  # tokens that can bear on how the next one is spelled: a character's bytes


class Tokenizer:
    """Encoding takes time, so call it off the event loop."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped
        self._backend = wrapped.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._special = {token for token, entry in added.items() if entry.special}
        self.longest_token = max(map(len, self._backend.get_vocab()))  # in characters
        self.end_of_turn = self._find_end_of_turn()

    @classmethod
    def load(cls, folder: Path, *, optional: bool) -> "Tokenizer | None":
        if not (folder / "tokenizer.json").is_file():
            if optional:
                return None
            raise SetupError(f"{folder} has no tokenizer.json; add the model's tokenizer files")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        from transformers import PreTrainedTokenizerFast  # takes a second

        try:
            return cls(PreTrainedTokenizerFast.from_pretrained(folder))
        except Exception as error:  # tokenizers raises the base class itself
            cause = " ".join(str(error).split())
            raise SetupError(
                f"cannot load the tokenizer in {folder} ({cause}); restore it"
            ) from None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def split(self, text: str, *, add_special_tokens: bool) -> list[str]:
        """Each token's share of `text`, such that they join to exactly that text."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ends = list(accumulate((end for _, end in encoding.offsets), max))
        return [text[start:end] for start, end in pairwise([0, *ends[:-1], len(text)])]

    def render(self, messages: list[dict[str, Any]], *, open_turn: bool = True) -> str:
        """A chat as the model reads it. The template writes any special tokens itself."""
        if not self._wrapped.chat_template:
            raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
        try:
            return str(
                self._wrapped.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=open_turn
                )
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise ApiError(400, f"the chat template refused: {error}", "messages") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def spell(self, tokens: Sequence[int]) -> str:
        """With special tokens written out."""
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def _find_end_of_turn(self) -> frozenset[int]:
        """What ends a chat reply. Some templates close turns with a token that is not EOS."""
        ends = {self._wrapped.eos_token_id} - {None}
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        with suppress(ApiError):
            closing = self.render(chat, open_turn=False).partition("REPLY")[2].strip()
            ends |= self._special.intersection(self.encode(closing, add_special_tokens=False)[:1])
        return frozenset(ends)


class Detokenizer:
    """Turns a stream of tokens into pieces of text, never splitting a character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], context: Sequence[int]) -> None:
        self._decode = decode
        # Some decoders garble a whole run of bytes that begins inside a character.
        tails = [list(context[-length:]) for length in range(_CONTEXT, 2 * _CONTEXT)]
        self._context = next((tail for tail in tails if decode(tail)[:1] != _BROKEN), tails[0])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        piece = self.rest()
        if not piece or piece.endswith(_BROKEN):
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def rest(self) -> str:
        """The text that is being held back."""
        known, text = self._decode(self._context), self._decode(self._context + self._pending)
        # A context that ends inside a character is spelled differently once that is complete.
        return text[len(known if text.startswith(known) else known.rstrip(_BROKEN)) :]
