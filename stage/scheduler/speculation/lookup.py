"""Prompt lookup: the drafts are what followed the last few tokens when they occurred before."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from stage.scheduler.batch import Pass
from stage.scheduler.batching.cost_model import CostModel
from stage.scheduler.sequence import Sequence
from stage.settings import StageSettings

_NGRAM_SIZES = 2, 4, 8
_MULTIPLIER, _PRIME = 1_583_458_089, 2**31 - 1
_OUTPUT_ROOM = 4096  # tokens for which a table has room, beyond those that it starts with
# The chance that a match goes on, by the bit length of its length: 2 to 3, 4 to 7, and so on.
_PRIOR_CHANCES, _PRIOR_WEIGHT = (0, 0, 0.3, 0.55, 0.75, 0.9), 4
_MAX_LENGTH = 2 ** (len(_PRIOR_CHANCES) - 2)
_DECAY = 0.95  # of the evidence about a length, whenever more arrives


class PromptLookup:
    def __init__(self, settings: StageSettings, cost_model: CostModel) -> None:
        self._max_drafts = settings.speculate
        self._cost_model = cost_model
        self._matches = WeakKeyDictionary[Sequence, Match]()

    def plan(self, sequences: list[Sequence], streams: int, others: int) -> list[int]:
        costs, loops = self._cost_model.costs_of_drafts, self._cost_model.loops
        step_s = costs.step(loops, streams + others, sum(each.num_computed for each in sequences))
        step_rows = step_s / (loops * costs.row)
        return [self._num_drafts(sequence, streams + others, step_rows) for sequence in sequences]

    def propose(self, sequences: list[Sequence]) -> list[Pass]:
        for sequence in sequences:
            if sequence.num_drafts:
                first = _num_unread(sequence)
                ahead = range(first, first + sequence.num_drafts)
                sequence.drafts[:] = map(self._matches[sequence].token, ahead)
        return []

    def observe(self, drafted: int, accepted: int) -> None:
        """Do nothing, since a match learns from every token, whether it was drafted or not."""

    def _num_drafts(self, sequence: Sequence, rows: int, step_rows: float) -> int:
        """Add drafts for as long as each raises the batch's expected tokens a second.

        Without drafts, the step costs as much as `step_rows` drafts would add to it.
        """
        if not (match := self._matches.get(sequence)):
            room = min(sequence.max_kv_len - len(sequence.tokens), _OUTPUT_ROOM)
            match = self._matches[sequence] = Match(sequence.tokens, room)
        match.catch_up()
        tokens, chance, unread = float(rows), 1.0, _num_unread(sequence)
        for ahead in range(unread):
            chance *= match.chance(ahead)
        for drafts in range(self._max_drafts):
            chance *= match.chance(unread + drafts)
            if not chance or chance * (step_rows + drafts) <= tokens:
                return drafts
            tokens += chance
        return self._max_drafts


class Match:
    """The longest recent match of a text's last tokens, which follows the text as that grows.

    Each token takes constant time. A match predicts every token, so the text's own record says how
    far to trust it: drafts stop when its predictions keep failing, and return when they come true.
    """

    def __init__(self, tokens: "array[int]", room: int) -> None:
        self._tokens, self._seen = tokens, len(tokens)
        self._source = self._length = 0  # where the match goes on, and how long it is so far
        self._hits = [chance * _PRIOR_WEIGHT for chance in _PRIOR_CHANCES]
        self._tries = [float(_PRIOR_WEIGHT)] * len(_PRIOR_CHANCES)
        # Where each n-gram last ended, by its hash. A collision only loses a match.
        self._ends = np.zeros(4 * len(_NGRAM_SIZES) * (len(tokens) + room) + 1, np.int32)
        text = np.pad(np.array(tokens, np.int64), (_NGRAM_SIZES[-1], 0))
        ends = np.arange(1, len(tokens))
        backwards = (text[ends + offset] for offset in reversed(range(_NGRAM_SIZES[-1])))
        for cells in self._cells(backwards):
            self._ends[cells] = ends
        self._index_newest()

    def catch_up(self) -> None:
        """Follow the tokens that have been added to the text."""
        while self._seen < len(self._tokens):
            if self._length:
                is_right = self._tokens[self._source] == self._tokens[self._seen]
                kind = _kind(self._length)
                self._hits[kind] = self._hits[kind] * _DECAY + is_right
                self._tries[kind] = self._tries[kind] * _DECAY + 1
                self._source, self._length = self._source + 1, self._length + 1 if is_right else 0
            self._seen += 1
            self._index_newest()

    def token(self, ahead: int) -> int:
        """Predict the token after `ahead` more. A match that reaches the text's end repeats."""
        return self._tokens[self._source + ahead % (self._seen - self._source)]

    def chance(self, ahead: int) -> float:
        """Estimate the chance that this prediction is right, if those before it are."""
        kind = _kind(self._length + ahead) if self._length else 0
        return self._hits[kind] / self._tries[kind]

    def _index_newest(self) -> None:
        """Enter the n-grams that end the text. If there is no match, look for one among them."""
        end, is_looking = self._seen, not self._length
        for cell in self._cells(reversed(self._tokens[max(0, end - _NGRAM_SIZES[-1]) : end])):
            if is_looking:
                length = self._common_length(earlier := self._ends.item(cell), end)
                if length >= max(self._length, _NGRAM_SIZES[0]):
                    self._source, self._length = earlier, length
            self._ends[cell] = end

    def _common_length(self, earlier: int, end: int) -> int:
        tokens, length, most = self._tokens, 0, min(earlier, _MAX_LENGTH) if earlier < end else 0
        while length < most and tokens[earlier - length - 1] == tokens[end - length - 1]:
            length += 1
        return length

    def _cells(self, backwards: Iterable[Any]) -> Iterator[Any]:
        """Yield the cell of each n-gram, from tokens in reverse order, or from arrays of them."""
        key = 0
        for size, token in enumerate(backwards, start=1):
            key = (key + token + 1) * _MULTIPLIER % _PRIME
            if size in _NGRAM_SIZES:
                yield key % len(self._ends)


def _kind(length: int) -> int:
    return min(length, _MAX_LENGTH).bit_length()


def _num_unread(sequence: Sequence) -> int:
    """Return how many tokens, up to the one that is starting, are still only on the device."""
    return sequence.num_computed + 1 - len(sequence.tokens)
