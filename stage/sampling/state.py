"""Keeps each slot's sampling parameters, and says what must be written to its tables on the device.

A request's rows of the tables follow from its parameters and its tokens so far. They are written
when it first samples in a slot, so they are the same after a preemption and on any worker. From
then on the device counts the tokens that it samples, and only accepted drafts and a grammar's
masks have to be sent.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stage.api import SamplingParams
from stage.devices.base import Column, Table, Write
from stage.grammar import Mask
from stage.kernels import noise
from stage.kernels.base import NO_SLOT, OUTPUT_COUNT, SamplingMetadata, SamplingTables
from stage.scheduler.batch import Span
from stage.scheduler.sequence import SequenceView

_COPIED = SamplingMetadata._fields[: SamplingMetadata._fields.index("penalty_slot")]
_SLOT = np.dtype(
    [(name, np.int64 if name == "top_k" else np.float32) for name in _COPIED]
    + [(name, np.int64) for name in ("penalty_slot", "masked_until", "seed_word")]
)


class SamplingState:
    def __init__(self, tables: SamplingTables) -> None:
        self._mask_bits = tables.masks[0].nbytes * 8
        slots, self._vocab = tables.counts.shape
        self._ring = len(tables.masks) // slots
        self._slots = np.zeros(slots + 1, _SLOT)  # the last is for padding rows
        self._slots["penalty_slot"] = NO_SLOT
        self._owners: dict[int, weakref.ref[SequenceView]] = {}
        self._num_counted = [0] * slots  # tokens in `counts` once all submitted work has run

    def writes(self, spans: Iterable[Span], is_draft: bool) -> Iterator[Write]:
        """Yield what must be written before these spans sample."""
        cells, masks = list[int](), dict[int, Mask]()
        for span in spans:
            sequence = span.sequence
            slot = sequence.slot
            if slot not in self._owners or self._owners[slot]() is not sequence:
                yield from self._assign(slot, sequence)
            if (counted := self._num_counted[slot]) < len(sequence.tokens):
                cells += (slot * self._vocab + token for token in sequence.tokens[counted:])
                counted = len(sequence.tokens)
            self._num_counted[slot] = counted + is_final(span, is_draft)
            if sequence.grammar:
                masks |= self._grammar_masks(slot, sequence)
        if masks:
            yield Write(Table.MASKS, np.array([*masks]), np.stack([*masks.values()]))
        if cells:
            increments = np.full(len(cells), OUTPUT_COUNT, np.int32)
            yield Write(Table.COUNTS, np.array(cells), increments)

    def columns(
        self, slots: NDArray[np.int64], positions: NDArray[np.int64], is_counted: Column
    ) -> list[Column]:
        """Return each row's first cell of `counts`, what it adds, and its metadata up to `key`."""
        rows = self._slots[slots]
        has_counts = rows["penalty_slot"] != NO_SLOT
        return [
            slots * has_counts * self._vocab,
            (has_counts * is_counted * OUTPUT_COUNT).astype(np.int32),
            *(rows[name].copy() for name in (*_COPIED, "penalty_slot")),
            np.where(positions < rows["masked_until"], self._mask_row(slots, positions), NO_SLOT),
            noise.key(rows["seed_word"], positions),
        ]

    def _grammar_masks(self, slot: int, sequence: SequenceView) -> dict[int, Mask]:
        """Return the masks that the known tokens and drafts decide, by row. Later rows get none."""
        assert sequence.grammar is not None
        masks, first = sequence.grammar.masks(sequence.drafts), len(sequence.tokens)
        self._slots["masked_until"][slot] = first + len(masks)
        return {self._mask_row(slot, at): mask for at, mask in enumerate(masks, first)}

    def _mask_row(self, slots: Any, positions: Any) -> Any:
        return slots * self._ring + positions % self._ring

    def _assign(self, slot: int, sequence: SequenceView) -> Iterator[Write]:
        params = sequence.request.params
        is_penalised = _has_penalties(params)
        is_masked = len(sequence.tokens) < sequence.prompt_len + params.min_tokens
        self._owners[slot] = weakref.ref(sequence)
        self._num_counted[slot] = len(sequence.tokens) if is_penalised else sys.maxsize
        self._slots[slot] = (
            *(getattr(params, name) for name in _COPIED),
            slot if is_penalised else NO_SLOT,
            sequence.prompt_len + params.min_tokens,
            noise.seed_word(params.seed),
        )
        if is_penalised:
            prompt, outputs = np.split(np.array(sequence.tokens, np.int64), [sequence.prompt_len])
            seen = np.unique(prompt)
            counts = np.array([1, OUTPUT_COUNT], np.int32).repeat([len(seen), len(outputs)])
            tokens = np.concatenate([seen, outputs])
            yield Write(Table.SLOT_COUNTS, tokens, counts, slot)
            biased, biases = zip(*params.logit_bias or [(0, 0.0)], strict=True)
            yield Write(Table.SLOT_BIASES, np.array(biased), np.array(biases, np.float32), slot)
        if is_masked:
            allowed = np.ones(self._mask_bits, bool)
            allowed[[token for token in params.stop_token_ids if token < self._vocab]] = False
            words = np.packbits(allowed, bitorder="little").view(np.int32)
            rows = self._mask_row(slot, np.arange(self._ring))
            yield Write(Table.MASKS, rows, np.tile(words, (self._ring, 1)))


def is_final(span: Span, is_draft: bool) -> bool:
    """Return whether a span samples one token that cannot be rejected. The device counts those."""
    return not is_draft and span.stop - span.start == 1


def _has_penalties(params: SamplingParams) -> bool:
    additive = params.logit_bias or params.presence_penalty or params.frequency_penalty
    return bool(additive) or params.repetition_penalty != 1
