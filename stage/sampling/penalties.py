"""Applies logit biases, penalties and `min_tokens` to logits before sampling.

All of it follows from a request and its tokens so far. With no state of its own, it is the same
under speculation, after a preemption and on any worker.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stage.api import SamplingParams
from stage.devices.base import Column
from stage.scheduler.sequence import Sequence


class Penalties(NamedTuple):
    """The penalties of a whole batch. A *cell* is an index into its flattened logits."""

    biased: Tensor  # cells
    biases: Tensor
    banned: Tensor  # cells
    seen: Tensor  # each row's tokens so far; ~state_index for one that is not read back yet
    runs: Tensor  # `seen` in runs, each a prompt or its outputs: (tokens, row, whether outputs)
    factors: Tensor  # for each run: its row's repetition, presence and frequency penalties

    def apply(self, logits: Tensor, sampled: Tensor) -> Tensor:
        """Return a penalised copy of the logits. `sampled` holds tokens by their state indices."""
        cells = logits.flatten().index_add(0, self.biased, self.biases)
        if len(self.seen):
            run = torch.repeat_interleave(self.runs[:, 0], output_size=len(self.seen))
            _, row, is_output = self.runs[run].unbind(1)
            repetition, presence, frequency = self.factors[run].unbind(1)
            seen = self.seen.long()
            at = row * logits.shape[1] + seen.where(seen >= 0, sampled[(~seen).clamp(min=0)])
            made = torch.zeros_like(cells).index_add_(0, at, is_output.float())[at]
            scores = cells[at]
            scores = torch.where(scores > 0, scores / repetition, scores * repetition)
            # A token that was seen several times gets the same score from each.
            cells.index_copy_(0, at, scores - presence * (made > 0) - frequency * made)
        return cells.index_fill_(0, self.banned, -torch.inf).view_as(logits)


# The fields of a `Penalties` that changes nothing, yet runs every kernel.
WARM_UP_COLUMNS: list[Column] = [
    np.zeros(1, np.int64),
    np.zeros(1, np.float32),
    np.zeros(0, np.int64),
    np.zeros(1, np.int32),
    np.array([[1, 0, 0]]),
    np.array([[1, 0, 0]], np.float32),
]


def has_penalties(params: SamplingParams) -> bool:
    return bool(params.logit_bias or params.min_tokens) or _depend_on_tokens(params)


def build_columns(
    rows: list[tuple[Sequence, int]], state_index: Callable[[Sequence, int], int], vocab: int
) -> list[Column]:
    """Return the fields of `Penalties`. Each row samples a sequence's token at a position."""
    biases, banned = dict[int, float](), list[int]()
    seen, runs, factors = [np.zeros(0, np.int32)], list[int](), list[float]()
    for row, (sequence, position) in enumerate(rows):
        params, outputs = sequence.request.params, position - sequence.prompt_len
        biases |= {row * vocab + token: bias for token, bias in params.logit_bias}
        if outputs < params.min_tokens:
            banned += (row * vocab + token for token in params.stop_token_ids)
        if _depend_on_tokens(params):
            unread = [~state_index(sequence, at) for at in range(len(sequence.tokens), position)]
            seen += np.asarray(sequence.tokens[:position], np.int32), np.array(unread, np.int32)
            runs += sequence.prompt_len, row, False, outputs, row, True
            factor = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
            factors += factor * 2
    return [
        np.fromiter(biases, np.int64),
        np.fromiter(biases.values(), np.float32),
        np.array(banned, np.int64),
        np.concatenate(seen),
        np.array(runs, np.int64).reshape(-1, 3),
        np.array(factors, np.float32).reshape(-1, 3),
    ]


def _depend_on_tokens(params: SamplingParams) -> bool:
    additive = params.presence_penalty or params.frequency_penalty
    return bool(additive) or params.repetition_penalty != 1
