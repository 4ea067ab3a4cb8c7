"""The model's tokens as llguidance sees them. The router and each worker build the same view."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from router.text.parsers.reply_parser import find_markers

_SPECIAL = b"\xff"  # no UTF-8 text has this byte, so no grammar allows a token that begins with it
_LIMITS = LLParserLimits(verbose_errors=False)  # an error must not quote the reply


def load_vocabulary(folder: Path) -> LLTokenizer | None:
    """Return the vocabulary, or None if the model has no tokenizer that llguidance can read."""
    try:
        source = (folder / "tokenizer.json").read_text(encoding="utf-8-sig")
        plain = LLTokenizer(source, slices=[])
    except (OSError, ValueError):
        return None
    added = json.loads(source).get("added_tokens", ())
    special = {each["id"]: each["content"] for each in added if each["special"]}
    return LLTokenizer(TokenizerWrapper(_TextTokens(plain, special.keys() - find_markers(special))))


def create_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar, without holding the GIL. A bad one leaves the matcher in error."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)


def matcher_error(matcher: LLMatcher) -> str:
    """Return the error as one line, without the excerpt of the grammar that may follow it."""
    error = re.split(r"\n +\d+ \||\n<non-verbose/>", matcher.get_error())[0]
    return " ".join(error.split())[-400:]


class _TextTokens:
    """In this view, every token that adds text to a reply is plain text, and markers are too.

    So one grammar serves a model that has a token for `<tool_call>` and one that spells it out.
    The end of the text is a token past the real ones, since each request has its own stop tokens.
    """

    bos_token_id = None

    def __init__(self, plain: LLTokenizer, special: Collection[int]) -> None:
        self._plain = plain
        self.tokens = [
            _SPECIAL + b"unnamed %d" % token if token in special else plain.decode_bytes([token])
            for token in range(plain.vocab_size)
        ]
        self.eos_token_id = len(self.tokens)
        self.tokens.append(_SPECIAL + b"end")

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that a grammar forces as the model's own tokenizer would, if that fits."""
        tokens = self._plain.tokenize_bytes(text)
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return self._plain.greedy_tokenize(text.decode(errors="ignore"))
