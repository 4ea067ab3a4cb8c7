"""Random token ids that share a prefix only where a trace says so."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pdloop.bench.traces.rows import BLOCK_TOKENS

Tokens = NDArray[np.int32]

# Above the control and byte tokens of common vocabularies, and below the end of the smallest.
ORDINARY_IDS = range(1_000, 20_000)


@dataclass
class _PrefixNode:
    """A node in the tree of all prompts."""

    tokens: Tokens
    next_first_token: int  # counts up, so that continuations differ from their first token
    children: dict[int, "_PrefixNode"] = field(default_factory=dict)


class PromptMaker:
    def __init__(self, seed: int, vocab_size: int | None, shrink: float) -> None:
        stop = min(ORDINARY_IDS.stop, vocab_size or ORDINARY_IDS.stop)
        self._ids = range(min(ORDINARY_IDS.start, stop // 2), stop)
        self._random = np.random.default_rng(seed)
        self._shrink = shrink
        self._root = self._block(np.empty(0, np.int32))

    def make(self, length: int, hash_ids: Sequence[int]) -> Tokens:
        block, parts, filled = self._root, [], 0
        for count, hash_id in enumerate(hash_ids, 1):
            if filled >= length:
                break
            # Rounding each block's end, not its size, keeps blocks in step with shrunk lengths.
            end = round(count * BLOCK_TOKENS / self._shrink)
            if hash_id not in block.children:
                block.children[hash_id] = self._block(self._tokens_after(block, end - filled))
            block, filled = block.children[hash_id], end
            parts.append(block.tokens)
        if filled < length:
            parts.append(self._tokens_after(block, length - filled))
        return np.concatenate(parts)[:length]

    def unshared(self, length: int) -> Tokens:
        """Return tokens that differ from all other prompts from their first one on."""
        return self._tokens_after(self._root, length)

    def _block(self, tokens: Tokens) -> _PrefixNode:
        return _PrefixNode(tokens, int(self._random.integers(len(self._ids))))

    def _tokens_after(self, block: _PrefixNode, count: int) -> Tokens:
        tokens = self._random.integers(self._ids.start, self._ids.stop, count, np.int32)
        tokens[:1] = self._ids[block.next_first_token % len(self._ids)]
        block.next_first_token += 1
        return tokens
