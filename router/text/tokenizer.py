"""Text to tokens, and tokens back to text."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from router.errors import ApiError
from router.text.borders import Borders
from router.text.detokenizer import INCOMPLETE
from router.text.parsers.reply_parser import find_markers
from router.text.templates.chat_renderer import ChatRenderer
from router.text.templates.chat_template import ChatTemplate
from stage.api import SetupError

_FileParts = dict[str, msgspec.Raw]
_CUT_MARGIN = 256  # cutting a piece out of a text may add up to this many tokens to it
_PIECE = 2**16  # characters

# A byte-level vocabulary writes a visible byte as itself, and the others as U+0100 onwards.
_VISIBLE = [byte for byte in range(33, 256) if chr(byte).isprintable()]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class TemplateOptions(NamedTuple):
    """These options replace the model's own template, and the parsers detected from it."""

    template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None


_DETECTED = TemplateOptions()


def check_tokenizer_file(folder: Path) -> None:
    if not (folder / "tokenizer.json").is_file():
        cure = "add the model's tokenizer files, or convert its tiktoken.model or tekken.json"
        page = "docs/tools-and-reasoning.md#tokenizers"
        raise SetupError(f"{folder} has no tokenizer.json; {cure} as {page} shows")


class Tokenizer:
    """This class wraps a Hugging Face tokenizer. Encoding is slow, so do it off the event loop."""

    def __init__(self, wrapped: Any, options: TemplateOptions = _DETECTED) -> None:
        self._wrapped = wrapped
        self._backend = wrapped.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._special = {token: entry.content for token, entry in added.items() if entry.special}
        self._silent = self._special.keys() - find_markers(self._special)
        self.template = ChatTemplate(wrapped, options.template)
        self.chats = ChatRenderer(self.template, options.tool_call_parser, options.reasoning_parser)
        self.eos = frozenset({wrapped.eos_token_id} - {None})
        self.end_of_turn = self._find_end_of_turn()
        self._anchor = self.encode(".", add_special_tokens=False)
        self.borders, self.wrapping = Borders(self._backend), self._find_wrapping()
        self.known_texts = defaultdict[object, dict[int, str]](dict)  # for each way to decode
        self.token_bytes = cache(self._token_bytes)

    @classmethod
    def load(
        cls, folder: Path, *, optional: bool, options: TemplateOptions = _DETECTED
    ) -> Self | None:
        if optional and not (folder / "tokenizer.json").is_file():
            return None
        check_tokenizer_file(folder)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # other cores are the workers'
        from transformers import PreTrainedTokenizerFast  # takes a second

        try:
            # Some of Mistral's tokenizer files split text by the wrong regex. transformers mends
            # only those, but its cure would break a tokenizer that splits by no regex at all.
            parts = msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_FileParts)
            splits_by_regex = b'"Regex"' in bytes(parts.get("pre_tokenizer", b""))
            wrapped = PreTrainedTokenizerFast.from_pretrained(
                folder, fix_mistral_regex=splits_by_regex
            )
        except Exception as error:  # tokenizers raises the base class itself
            cause = " ".join(str(error).split())
            message = f"cannot load the tokenizer in {folder} ({cause}); restore its files"
            raise SetupError(message) from None
        return cls(wrapped, options)

    @property
    def info(self) -> Mapping[str, Any]:
        """Return what a client needs to build prompts as the server would."""
        return self._wrapped.special_tokens_map | {  # type: ignore[no-any-return]
            "tokenizer_class": type(self._wrapped).__name__,
            "chat_template": self.template.source,
        }

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike the backend's `encode`, this releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def surely_exceeds(self, text: str, max_tokens: int) -> bool:
        """Tell from a text's start if it is too long. Encoding it all takes 100 times its size."""
        if len(text) <= 4 * (max_tokens + _CUT_MARGIN):
            return False
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        counts = (len(self.encode(each, add_special_tokens=False)) - _CUT_MARGIN for each in pieces)
        return any(total > max_tokens for total in accumulate(counts))

    def split(self, text: str, *, add_special_tokens: bool) -> list[str]:
        """Split `text` into one string for each token. The strings add up to exactly `text`."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ends = list(accumulate((end for _, end in encoding.offsets), max))
        return [text[start:end] for start, end in pairwise([0, *ends[:-1], len(text)])]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def decode_with_special(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def decode_with_markers(self, tokens: Sequence[int]) -> str:
        """Leave out special tokens, but for those that a parser or a grammar takes as text."""
        return self.decode_with_special([token for token in tokens if token not in self._silent])

    def special_tokens_in(self, text: str) -> dict[int, str]:
        return {token: name for token, name in self._special.items() if name in text}

    def id_to_token(self, token: int) -> str:
        """Return a token's vocabulary entry, or "" for an id that only the model has."""
        return self._backend.id_to_token(token) or ""

    def _token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds inside a text, which may be part of a character."""
        # Alone, a word would lose its leading space to some decoders.
        anchor_text = self.decode_with_special(self._anchor)
        text = self.decode_with_special([*self._anchor, token]).removeprefix(anchor_text)
        if INCOMPLETE in text:
            name = self.id_to_token(token)
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(byte[1])
            if _BYTE_OF.keys() >= set(name):
                return bytes(map(_BYTE_OF.__getitem__, name))
        return text.encode()

    def _find_wrapping(self) -> tuple[list[int], list[int]] | None:
        """Find the special tokens that go before and after a text, or None if that is not clear."""
        added, whole = (self.encode(text, add_special_tokens=True) for text in ("", "."))
        splits = [(added[:at], added[at:]) for at in range(len(added) + 1)]
        found = [(head, tail) for head, tail in splits if head + self._anchor + tail == whole]
        is_once = 0 < len(self._anchor) == len({*self._anchor})  # a post-processor may repeat it
        return found[0] if is_once and len(found) == 1 else None

    def _find_end_of_turn(self) -> frozenset[int]:
        """Find the tokens that end a chat reply. Some templates use a token other than EOS."""
        ends = {*self.eos, *self.special_tokens_in("".join(self.chats.form.stop_tokens))}
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        with suppress(ApiError):
            rendered = self.template.render(chat, add_generation_prompt=False)
            closing = rendered.partition("REPLY")[2].strip()
            ends |= self._silent.intersection(self.encode(closing, add_special_tokens=False)[:1])
        return frozenset(ends)
