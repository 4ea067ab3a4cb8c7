"""Cutting a text into pieces whose tokens, joined, are exactly those of the whole text.

A tokenizer takes out its added tokens first, and handles each stretch between them alone. So a
text can be cut before such a token. The token stays at the head of its piece, and thus the text
after it is not taken for a text's start, to which some tokenizers add a space.
"""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

_MIN_PIECE = 256  # characters; each piece costs a look-up in every turn
_LONG_PIECE = 2048  # from here on a word's end will do as a border
_OPENERS = "<["  # which are not white space, and not part of a word
_NOWHERE = "(?!)"
_WORD_END = "(?<=[a-z]) "
# Llama 3 and Qwen split by these, and like GPT-2's own they end a word before a space.
_WORD_SPLITS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + numbers
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for numbers in (r"\p{N}{1,3}", r"\p{N}")
]


class Borders:
    """The places at which one tokenizer is known to begin afresh."""

    def __init__(self, backend: Any) -> None:
        added = list(backend.get_added_tokens_decoder().values())
        names = [] if backend.encode_special_tokens else _border_tokens(added)
        tokens = "|".join(map(re.escape, names)) or _NOWHERE
        words = _WORD_END if _splits_words(backend, added) else _NOWHERE
        self._token, self._any = re.compile(tokens), re.compile(f"{tokens}|{words}")
        if words == _NOWHERE:
            self._any = self._token  # which is searched for much faster

    def cut(self, text: str) -> list[str]:
        """Cut a text. One that begins alike is cut alike, as far as the two agree."""
        pieces, start, token, other = [], 0, self._token.search, self._any.search
        while border := (
            token(text, start + _MIN_PIECE, start + _LONG_PIECE) or other(text, start + _LONG_PIECE)
        ):
            pieces.append(text[start : (start := border.start())])
        return [*pieces, text[start:]]


def _border_tokens(added: Sequence[Any]) -> list[str]:
    """Return the added tokens before which the tokenizer always cuts, whatever comes earlier."""
    raw = [token for token in added if not token.normalized]  # the others are found later
    looking_back = [token.content for token in raw if token.lstrip or token.single_word]
    # A token that began earlier could reach into a border with one of these.
    tails = {
        token.content[at:]
        for token in raw
        for at, character in enumerate(token.content)
        if at and character in _OPENERS
    }
    rivals = [*looking_back, *tails]
    # Numbered tokens are spare ones, of which there may be thousands to search for.
    names = [token.content for token in raw if re.fullmatch(r"[<\[]\D*", token.content)]
    return [
        name
        for name in names
        if not any(name.startswith(rival) or rival.startswith(name) for rival in rivals)
    ]


def _splits_words(backend: Any, added: Sequence[Any]) -> bool:
    """Tell whether the tokenizer always cuts between a small letter and a space."""
    if any(t.rstrip or t.single_word or re.search(_WORD_END, t.content) for t in added):
        return False
    if any(step["type"] != "NFC" for step in _steps(backend.normalizer, "normalizers")):
        return False
    match _steps(backend.pre_tokenizer, "pretokenizers"):
        case [*before, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return all(step["type"] == "Digits" for step in before)
        case [
            {"pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False},
        ]:
            return regex in _WORD_SPLITS
    return False


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer, as tokenizer.json has them."""
    if stage is None:
        return []
    described = msgspec.json.decode(stage.__getstate__())
    return list(described.get(key, [described]))
