"""The programs that a device runs. Each loads its rows' hidden states and stores them back.

They are functions of tensors alone, so that a GPU can capture them as graphs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

import torch
from torch import Tensor

from stage.cache.layout import KVLayers
from stage.devices.base import Table
from stage.kernels.base import NO_TOKEN, Attention, SamplingMetadata
from stage.layers.exit_gate import Gate
from stage.models.base import Model
from stage.runner.adapter_bank import AdapterBank
from stage.runner.buffers import Buffers
from stage.runner.frames import FrameRoom
from stage.sampling import logprobs
from stage.settings import LogprobsMode

Results = Sequence[Tensor]

_SCORED_ROWS = 128  # at a time, since each has a whole vocabulary of logits
# Where a row of the draft layer finds the hidden state before it, unless that is in a page.
IN_OWN_ROW, IN_ROW_BEFORE = -1, -2


class Program(StrEnum):
    """The names of the methods of `Programs`, by which rank 0 tells the others what to run."""

    WRITE = auto()
    FILL_ADAPTER = auto()
    SET_ADAPTERS = auto()
    ENCODE = auto()
    PLACE_FRAME = auto()
    CLEAR_DEEPSTACK = auto()
    PRELUDE = auto()
    LOOP = auto()
    COPY_KV = auto()
    DRAFT_LAYER = auto()
    SAMPLE = auto()
    WRITE_CODA_KV = auto()
    SCORE_PROMPT = auto()
    BARRIER = auto()


@dataclass(eq=False)
class Programs:
    model: Model
    layers: KVLayers
    buffers: Buffers
    gate: Gate | None
    logprobs_mode: LogprobsMode
    adapters: AdapterBank | None = None

    def __post_init__(self) -> None:
        self._run_loop = self.model.kernels.capture(self.model.loop)

    def write(self, _: Tensor, indices: Tensor, values: Tensor, table: int, slot: int) -> Results:
        sampling = self.buffers.sampling
        match table:
            case Table.PAGE_TABLES:
                self.buffers.tables.index_copy_(0, indices, values)
            case Table.MASKS:
                sampling.masks.index_copy_(0, indices, values)
            case Table.COUNTS:
                sampling.counts.view(-1).index_add_(0, indices, values)
            case Table.SLOT_COUNTS:
                sampling.counts[slot].zero_().index_add_(0, indices, values)
            case Table.SLOT_BIASES:
                sampling.biases[slot].zero_().index_add_(0, indices, values)
        return ()

    def fill_adapter(self, _: Tensor, slot: int, adapter: int) -> Results:
        assert self.adapters is not None
        self.adapters.fill(slot, adapter)
        return ()

    def set_adapters(self, _: Tensor, entries: Tensor) -> Results:
        """Say which adapter each row has, in all calls until the next of these."""
        assert self.adapters is not None
        self.adapters.set_entries(entries)
        return ()

    def encode(
        self, attn_metadata: Tensor, places: Tensor, pixels: Tensor, **where: int
    ) -> Results:
        """Take a step of the tower on a piece of a frame. This and the next two have no graphs."""
        sizes = where["height"], where["width"]
        self._room.encode(attn_metadata, places, pixels, where["step"], where["first"], sizes)
        return ()

    def place_frame(self, _: Tensor, state_indices: Tensor, first: int, row: int) -> Results:
        """Embed a frame's placeholders, which begin at this row of the next loop."""
        embeddings = self._room.place(first, row, len(state_indices))
        self.buffers.states.index_copy_(0, state_indices, embeddings)
        return ()

    def clear_deepstack(self, _: Tensor, state_indices: Tensor, first: int, row: int) -> Results:
        """Undo for later loops what `place_frame` has done with the same arguments."""
        self._room.deepstack[:, row : row + len(state_indices)] = 0
        return ()

    def prelude(
        self, attn_metadata: Tensor, state_indices: Tensor, known: Tensor, is_decode: bool = False
    ) -> Results:
        """Embed tokens. One that the host has not read back yet is taken from the device."""
        tokens = self._tokens(state_indices, known)
        self.buffers.tokens.index_copy_(0, state_indices, tokens)  # penalties count drafts there
        attention = self._attention(attn_metadata, is_decode) if self.layers.prelude else None
        self.buffers.states.index_copy_(0, state_indices, self.model.prelude(tokens, attention))
        return ()

    def loop(
        self, attn_metadata: Tensor, state_indices: Tensor, *columns: Tensor, is_decode: bool
    ) -> Results:
        """Run one loop, and return each row's exit gate if the model has one.

        With recurrent layers, the first column has the state rows. With LongRoPE, the last has one
        element, which chooses the factors for all rows. Those are copied into the pool's own
        table, so that one graph serves both sets. With three axes, the last has the positions.
        """
        states, pool = self.buffers.states, self.buffers.kv
        if (starts := self.buffers.rope_starts) is not None:
            pool.cos_sin_cache[:, : starts.shape[2]] = starts.index_select(0, columns[-1])[0]
        if pool.rotates_by_row:
            self._find_angles(columns[-1])
        state_rows = columns[0] if pool.states else None
        attention = self.model.kernels.attention(pool, attn_metadata, is_decode, state_rows)
        state = self._run_loop(states.index_select(0, state_indices), attention)
        # The loop may have overwritten its input, so that is read again.
        gates = (self.gate(states.index_select(0, state_indices), state),) if self.gate else ()
        states.index_copy_(0, state_indices, state)
        return gates

    def copy_kv(self, _: Tensor, copies: Tensor) -> Results:
        """Copy a token's last KV into the loops that it skipped, for later tokens to attend to."""
        self.model.kernels.copy_kv(self.buffers.kv, copies, self.layers.core)
        return ()

    def draft_layer(
        self,
        attn_metadata: Tensor,
        state_indices: Tensor,
        known: Tensor,
        sources: Tensor,
        pages: Tensor,
        following: Tensor,
        *positions: Tensor,
        is_draft: bool,
        is_decode: bool,
    ) -> Results:
        """Write the draft layer's KV, and pass each row's hidden state on to its page or successor.

        For a draft, the layer's output takes the place of that state, to be sampled from.
        """
        buffers, layer, kept = self.buffers, self.model.draft_layer, self.buffers.page_states
        assert layer is not None and kept is not None
        hidden, source = buffers.states.index_select(0, state_indices), sources[:, None]
        previous = buffers.previous.index_select(0, state_indices)
        previous = previous.where(source == IN_OWN_ROW, hidden.roll(1, dims=0))
        previous = previous.where(source < 0, kept[:, 0].index_select(0, sources.clamp(min=0)))
        buffers.previous.index_copy_(0, state_indices, previous)
        embedded = self.model.prelude(self._tokens(state_indices, known), None)
        embedded = embedded * (source != buffers.kv.zero_page)  # a first token follows no state
        if positions:
            self._find_angles(*positions)
        attention = self._attention(attn_metadata, is_decode)
        if is_draft:
            hidden = layer(embedded, previous, attention)
            buffers.states.index_copy_(0, state_indices, hidden)
        else:
            layer.attend(embedded, previous, attention)
        buffers.previous.index_copy_(0, following, hidden)
        kept.index_copy_(0, pages, hidden.to(kept.dtype)[:, None].expand(-1, kept.shape[1], -1))
        return ()

    def sample(
        self,
        attn_metadata: Tensor,
        state_indices: Tensor,
        following: Tensor,
        count_cells: Tensor,
        increments: Tensor,
        *columns: Tensor,
        num_logprobs: int,
        is_decode: bool = False,
    ) -> Results:
        """Sample tokens, store them at the state indices `following`, and count them.

        `columns` are the fields of `SamplingMetadata` but the last, which is on the device.
        """
        buffers, kernels = self.buffers, self.model.kernels
        logits = self.model.lm_head(self._coda(attn_metadata, state_indices, is_decode))
        metadata = SamplingMetadata._make([*columns, buffers.tokens.index_select(0, state_indices)])
        source, _, form = self.logprobs_mode.partition("_")
        kept = torch.empty_like(logits, dtype=torch.float32) if source == "processed" else None
        tokens, log_sums = kernels.sample(logits, metadata, buffers.sampling, kept)
        if kept is not None:
            logits = logprobs.apply_temperature(kept, metadata.temperature, form == "logprobs")
        if self.logprobs_mode != "raw_logprobs":
            log_sums = logits.logsumexp(dim=1) if form == "logprobs" else torch.zeros_like(log_sums)
        valid = tokens.clamp(min=0)  # a failed row runs on with token 0 until it is collected
        buffers.tokens.index_copy_(0, following, valid)
        buffers.sampling.counts.view(-1).index_add_(0, count_cells + valid, increments)
        return logprobs.with_logprobs(logits, tokens, log_sums, num_logprobs)

    def write_coda_kv(
        self, attn_metadata: Tensor, state_indices: Tensor, is_decode: bool
    ) -> Results:
        """Run the coda only for the KV that its layers write."""
        self._coda(attn_metadata, state_indices, is_decode)
        return ()

    def score_prompt(
        self,
        attn_metadata: Tensor,
        state_indices: Tensor,
        rows: Tensor,
        tokens: Tensor,
        num_logprobs: int,
        is_decode: bool = False,
    ) -> Results:
        """Run the coda, and return the log-prob that each of `rows` gives to its token."""
        hidden = self._coda(attn_metadata, state_indices, is_decode).index_select(0, rows)
        blocks = zip(hidden.split(_SCORED_ROWS), tokens.split(_SCORED_ROWS), strict=True)
        scores = [logprobs.score(self.model.lm_head(x), known, num_logprobs) for x, known in blocks]
        return [torch.cat(parts) for parts in zip(*scores, strict=True)]

    def barrier(self, _: Tensor, zero: Tensor) -> Results:
        """Wait until every rank has run all its earlier calls."""
        self.model.ranks.all_reduce(zero)
        return ()

    @property
    def _room(self) -> FrameRoom:
        assert self.buffers.frame_room is not None
        return self.buffers.frame_room

    def _find_angles(self, positions: Tensor) -> None:
        """Give each row the rotation of each pair, by its position on that pair's axis."""
        assert self.buffers.rope_by_axes is not None
        table, axes = self.buffers.rope_by_axes
        cells = positions.index_select(1, axes)[:, None].expand(-1, 2, -1)
        torch.gather(table, 0, cells, out=self.buffers.kv.cos_sin_cache[0, : len(cells)])

    def _tokens(self, state_indices: Tensor, known: Tensor) -> Tensor:
        return known.where(known != NO_TOKEN, self.buffers.tokens.index_select(0, state_indices))

    def _coda(self, attn_metadata: Tensor, state_indices: Tensor, is_decode: bool) -> Tensor:
        attention = self._attention(attn_metadata, is_decode) if self.layers.coda else None
        return self.model.coda(self.buffers.states.index_select(0, state_indices), attention)

    def _attention(self, attn_metadata: Tensor, is_decode: bool) -> Attention:
        return self.model.kernels.attention(self.buffers.kv, attn_metadata, is_decode)
