"""The tokens and page hashes of earlier prompts' pieces, so a turn pays only for what is new."""

import hashlib
import marshal
import sys
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import msgspec

from router.lru import LruCache
from router.text.tokenizer import Tokenizer
from stage.api import PAGE_TOKENS, Frame, frames_between, prefix_hashes

_IDS_IN_PIECE = 64 * PAGE_TOKENS  # of a prompt that is sent as token ids
_HASH_BYTES = 88  # a `bytes` of 32, and the pointer to it


class Piece(NamedTuple):
    number: int  # no other piece ever has it, so it stands for the piece's tokens
    length: int
    extremes: tuple[int, ...]  # its lowest and highest id
    tokens: tuple[int, ...]  # empty if the client sends them as ids


class EncodedPrompt(NamedTuple):
    tokens: tuple[int, ...]
    pieces: Sequence[Piece]

    @property
    def extremes(self) -> list[int]:
        """A few of its ids, among which are the lowest and the highest."""
        return [token for piece in self.pieces for token in piece.extremes]


def salt_of(owner: str, cache_salt: str | None) -> bytes:
    """Return what keeps cached things apart. Prompts with different salts share nothing."""
    return hashlib.sha256(msgspec.json.encode([owner, cache_salt])).digest()


class PromptCache(LruCache):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._numbers = count()
        self._ids: dict[int, int] = {}  # one object for each id, so that a token takes 8 bytes

    def encode(
        self, tokenizer: Tokenizer, text: str, salt: bytes, limit: int, add_special_tokens: bool
    ) -> EncodedPrompt | None:
        """Tokenize a text, or return None if what is new in it surely has over `limit` tokens."""
        if tokenizer.wrapping is None:
            if tokenizer.surely_exceeds(text, limit):
                return None
            return self.from_ids(
                tokenizer.encode(text, add_special_tokens=add_special_tokens), salt
            )
        texts = tokenizer.borders.cut(text)
        pieces = [self.get((salt, each)) for each in texts]
        new = [each for each, piece in zip(texts, pieces, strict=True) if not piece]
        if tokenizer.surely_exceeds("".join(new), limit):
            return None
        made: dict[str, Piece] = {}
        for each, ids in zip(new, tokenizer.encode_each(new), strict=True):
            piece = self._piece(ids, tuple(map(self._ids.setdefault, ids, ids)))
            made.setdefault(each, piece)
            self.put((salt, each), piece, sys.getsizeof(each) + sys.getsizeof(piece.tokens))
        pieces = [piece or made[each] for each, piece in zip(texts, pieces, strict=True)]
        before, after = tokenizer.wrapping if add_special_tokens else ([], [])
        tokens = list(before)
        for piece in pieces:
            tokens += piece.tokens
        tokens += after
        pieces = [*self._cut_ids(before, salt), *pieces, *self._cut_ids(after, salt)]
        return EncodedPrompt(tuple(tokens), pieces)

    def from_ids(self, ids: list[int], salt: bytes) -> EncodedPrompt:
        return EncodedPrompt(tuple(ids), self._cut_ids(ids, salt))

    def page_hashes(
        self, prompt: EncodedPrompt, root: bytes, media: Sequence[Frame] = ()
    ) -> list[bytes]:
        """Return the prompt's `prefix_hashes`. A root covers its salt, so it keeps them apart."""
        hashes, tokens, stop = [root], prompt.tokens, 0
        for piece in prompt.pieces:
            start, border, stop = stop - stop % PAGE_TOKENS, stop, stop + piece.length
            frames = [media[at] for at in frames_between(media, start, stop)] if media else []
            key = hashes[-1], tokens[start:border], piece.number, *frames
            if (more := self.get(key)) is None:
                more = tuple(prefix_hashes(tokens[start:stop], hashes[-1], frames, start))
                self.put(key, more, len(more) * _HASH_BYTES)
            hashes += more
        return hashes[1:]

    def _cut_ids(self, ids: list[int], salt: bytes) -> list[Piece]:
        pieces = []
        for start in range(0, len(ids), _IDS_IN_PIECE):
            part = ids[start : start + _IDS_IN_PIECE]
            packed = marshal.dumps(part, 2)  # the quickest way to bytes; they are never loaded
            if not (piece := self.get((salt, packed))):
                self.put((salt, packed), piece := self._piece(part, ()), len(packed))
            pieces.append(piece)
        return pieces

    def _piece(self, ids: Sequence[int], kept: tuple[int, ...]) -> Piece:
        return Piece(next(self._numbers), len(ids), (min(ids), max(ids)) if ids else (), kept)
