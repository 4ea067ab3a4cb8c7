"""What the kernels of recurrent layers share: their sizes, and where a state lies in its pages.

Both Gated DeltaNet and Mamba-2 convolve q, k and v over the last few tokens. Each value head then
has a matrix S, and for each token computes

    S = decay * S;  S += outer(k, u);  output = q @ S + skip * v

where u is `beta * (v - k @ S)` under the *delta rule*, and else v times the token's step size.
A row's *channels* are, for each key head, its q, its k and the v of all its value heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stage.api import SetupError

NO_BLOCK = NO_ROW = -1
UNIT_EPS = 1e-6  # added to the sum of squares by which the delta rule scales q and k

# The columns of a pass's *state rows*. Row i has the first row of span i, or `NO_ROW`. The others
# describe the row itself: its place in its span, that span's length, whether it begins a sequence,
# its slot, the block of the state before the span, and the block for that after the row, if any.
FIRST_ROW, OFFSET, LENGTH, IS_START, SLOT, SOURCE, TARGET = range(STATE_FIELDS := 7)


class RecurrentShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    is_delta: bool

    @property
    def head_width(self) -> int:
        """The values that belong to one key head."""
        return self.value_heads // self.key_heads * self.value_dim

    @property
    def channels(self) -> int:
        return self.key_heads * (2 * self.key_dim + self.head_width)

    def share(self, parts: int) -> "RecurrentShape":
        return self._replace(
            key_heads=self.key_heads // parts, value_heads=self.value_heads // parts
        )


class StateLayout(NamedTuple):
    """Each shard of a state is a row of float32 *words*, which goes on from page to page.

    For each layer it has the matrices of its heads, and then the convolution's last inputs.
    """

    key_heads: int  # of one shard
    group: int  # the value heads of each
    key_dim: int
    value_dim: int
    taps: int
    is_delta: bool
    shards: int  # that this rank has
    part_words: int  # from one shard to the next, within a page
    run_words: int  # of a shard in each page, so that no row of a matrix straddles two
    layer_words: int

    @classmethod
    def of(cls, shard: RecurrentShape, shards: int, part_bytes: int) -> Self:
        key_heads, value_heads, key_dim, dim, taps, is_delta = shard
        words, group = part_bytes // np.float32().itemsize, value_heads // key_heads
        if words < dim:
            raise SetupError(
                f"a row of this model's recurrent state takes {dim} values, but its pages have "
                f"room for {words}; choose a wider type for KV, or fewer ranks"
            )
        rows = value_heads * key_dim + -(-(taps - 1) * shard.channels // dim)
        sizes = words, words - words % dim, rows * dim
        return cls(key_heads, group, key_dim, dim, taps, is_delta, shards, *sizes)

    @property
    def shape(self) -> RecurrentShape:
        """The shape of all that this rank has."""
        key_heads = self.shards * self.key_heads
        return RecurrentShape(key_heads, key_heads * self.group, *self[2:6])

    def pages(self, layers: int) -> int:
        return -(-layers * self.layer_words // self.run_words)


@dataclass(frozen=True)
class StatePool:
    words: Tensor  # float32 [pages, words of a page]: the KV pool's own memory
    tables: Tensor  # int32 [slots, blocks, pages of a state]
    layout: StateLayout


class RecurrentSpec(NamedTuple):
    """The small weights of a recurrent layer, all in float32."""

    conv_weight: Tensor  # [taps, channels]
    conv_bias: Tensor  # [channels]
    log_decay: Tensor  # [value heads], for a step of size 1
    step_bias: Tensor  # [value heads]
    skip: Tensor  # [value heads]
    norm_weight: Tensor  # [value heads * value_dim]
    eps: float


def describe_states(
    spans: Sequence[tuple[int, int, int, Sequence[int]]], rows: int
) -> NDArray[np.int32]:
    """Return the state rows of spans, each of which is (start, stop, slot, blocks).

    The first block is read. The others are written: one after the span, or one after each row.
    Only the first of those may be the one that is read. Rows beyond the spans are padding.
    """
    described, firsts, lengths, targets, row = [], [], [], dict[int, int](), 0
    for start, stop, slot, (source, *written) in spans:
        described.append((NO_ROW, -row, stop - start, start == 0, slot, source, NO_BLOCK))
        firsts.append(row)
        lengths.append(stop - start)
        row += stop - start
        targets.update(enumerate(written, row - len(written)))
    table = np.zeros((rows, STATE_FIELDS), np.int32)
    table[:row] = np.array(described, np.int32).reshape(-1, STATE_FIELDS).repeat(lengths, axis=0)
    table[:row, OFFSET] += np.arange(row, dtype=np.int32)
    table[:, FIRST_ROW], table[:, TARGET] = NO_ROW, NO_BLOCK
    table[: len(firsts), FIRST_ROW], table[list(targets), TARGET] = firsts, list(targets.values())
    return table
