"""The device memory that outlasts a batch: KV, page tables, hidden states and what sampling keeps.

Since these stay on the device, a batch can be submitted before the one that it depends on has been
read back.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stage.cache.layout import pages_for
from stage.kernels.base import KVPool, SamplingTables
from stage.kernels.quantization import EIGHT_BIT_TYPES
from stage.kernels.states import StatePool
from stage.models.base import Model
from stage.models.config import ModelConfig
from stage.runner.frames import FrameRoom
from stage.runner.page_plan import PagePlan
from stage.scheduler.batch import Span
from stage.scheduler.sequence import SequenceView
from stage.settings import StageSettings

_ALIGNED_ENTRIES = 4  # Triton compiles a kernel again for a table that is not aligned to 16 bytes


def row_width(family: type[Model], config: ModelConfig) -> int:
    return family.state_width(config) + config.has_draft_layer * config.hidden_size


class Buffers:
    """Each token has a *state index* into `states` and `tokens`, in one of four areas.

    - A prompt's last token has its state row, whether it was computed here or imported.
    - A generated token has a place in its slot's ring, which also holds its drafts.
    - Any other token of a chunk has a place in the one area for chunks.
    - A padding row has the scratch index.

    With a draft layer, a token's row also has the hidden state before it, and a page has that of
    its latest token. So a sequence can go on drafting wherever its pages and its row have gone.
    """

    def __init__(
        self, model: Model, plan: PagePlan, pages: int, positions: int, settings: StageSettings
    ) -> None:
        config, device = model.config, model.kernels.device
        dtype = EIGHT_BIT_TYPES.get(settings.kv_cache_dtype, model.kernels.dtype)
        stored = model.kernels.allocate_pages((pages + 2, *plan.layout.shape), dtype)
        stored[pages].view(torch.uint8).zero_()
        # The lowest free slot is taken first, and every running sequence has a page of its own.
        slots = min(settings.max_num_seqs, pages_for(settings.kv_tokens or 0))
        entries = -(-pages_for(positions) // _ALIGNED_ENTRIES) * _ALIGNED_ENTRIES
        paged = len(plan.groups.paged), slots + 1, entries
        blocks = slots, settings.state_blocks, plan.groups.state_pages
        sizes = [math.prod(paged), math.prod(blocks)]
        self.tables = torch.full([sum(sizes)], pages + 1, dtype=torch.int32, device=device)
        tables, states = self.tables[: sizes[0]].view(paged), None
        if plan.states:
            words = stored.flatten(1).view(torch.float32)
            states = StatePool(words, self.tables[sizes[0] :].view(blocks), plan.states)
        heads = len(model.ranks.partition.of(config.num_heads))
        cos_sin_cache = model.cos_sin_cache(positions, is_short=positions <= config.short_context)
        self.kv = KVPool(
            stored, tables, cos_sin_cache, heads, config.windows, config.has_sinks, states
        )
        self.frame_room = FrameRoom(model.tower, settings.max_rows) if model.tower else None
        if config.tower and self.frame_room:
            model.deepstack = self.frame_room.deepstack.unbind()
            self.kv = replace(self.kv, has_reach=config.tower.sees_ahead)
        # If positions have three axes, this is the whole table, and the axis of each of its pairs.
        self.rope_by_axes: tuple[Tensor, Tensor] | None = None
        if config.tower and (sections := config.tower.rope_sections):
            pairs = range(cos_sin_cache.shape[-1])
            axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]
            self.rope_by_axes = cos_sin_cache[0], torch.tensor(axes).to(device)
            by_row = cos_sin_cache.new_zeros(1, settings.max_rows, *cos_sin_cache.shape[2:])
            self.kv = replace(self.kv, cos_sin_cache=by_row, rotates_by_row=True)
        # If sequences can be short or long, these are the first rows of that cache for each kind.
        self.rope_starts: Tensor | None = None
        if short := config.short_context_within(positions):
            starts = [model.cos_sin_cache(short, is_short) for is_short in (False, True)]
            self.rope_starts = torch.stack(starts)
        self._ring = settings.speculate + 1
        self.sampling = SamplingTables.allocate(slots, config.vocab_size, device, self._ring)
        self._first_ring = pages
        self._first_chunk = pages + slots * self._ring
        self.scratch_index = self._first_chunk + settings.max_rows
        self.rows = torch.empty(
            self.scratch_index + 1, row_width(type(model), config), device=device
        )
        self.states, self.previous = self.rows.tensor_split([model.state_width(config)], dim=1)
        self.page_states: Tensor | None = None  # [pages, shards, hidden]
        if plan.layers.draft:
            kept = stored[:, :, plan.layers.draft_start + 1 :].flatten(2)
            self.page_states = kept.view(model.kernels.dtype)[..., : config.hidden_size]
        self.tokens = torch.zeros(len(self.states), dtype=torch.int64, device=device)  # as sampled

    @property
    def transfer_regions(self) -> dict[str, Tensor]:
        """What a hand-off moves. Each is indexed by page, and `pages` then by shard."""
        pages = self.kv.zero_page
        return {"pages": self.kv.pages[:pages], "rows": self.rows[:pages]}

    def table_start(self, group: int, slot: int) -> int:
        """Return where a page table begins in `tables`. Those of recurrent states come last."""
        groups, slots, entries = self.kv.page_tables.shape
        if self.kv.states and group == groups:
            return groups * slots * entries + slot * self.kv.states.tables.stride(0)
        return (group * slots + slot) * entries

    def state_indices(self, spans: list[Span]) -> list[int]:
        indices = list[int]()
        for span in spans:
            sequence, start, stop, slot = span.sequence, span.start, span.stop, span.sequence.slot
            if span.offset is not None:
                first = self._first_chunk + span.offset
                indices += range(first, first + stop - start)
            elif stop - start == 1:  # as for every stream, so it is worth its own branch
                indices.append(self.ring_indices(slot, start))
            else:
                indices += (self.ring_indices(slot, at) for at in range(start, stop))
            if stop == sequence.prompt_len:
                indices[-1] = sequence.page_tables.state_row(stop)
        return indices

    def ring_indices(self, slots: Any, positions: Any) -> Any:
        """Return the state index of a generated token, or those of arrays of them."""
        return self._first_ring + slots * self._ring + positions % self._ring

    def newest_state(self, sequence: SequenceView) -> int:
        """Between batches, only the newest known token can have a state that is still needed."""
        if (known := len(sequence.tokens)) > sequence.page_tables.capacity:
            return self.scratch_index  # that token has not started
        return self.state_indices([Span(sequence, known - 1, known, depth=0)])[0]
