"""The interface that every set of kernels implements.

Activations have the kernels' `dtype`, and so has KV unless it is int8 or FP8. The residual stream
is always float32.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stage.api import PAGE_TOKENS
from stage.cache.layout import SCALE_BYTES
from stage.kernels.adapters import AdapterTables, AddDeltas, PairDeltas
from stage.kernels.quantization import LazyWeight, Weight
from stage.kernels.states import RecurrentSpec, StateLayout, StatePool
from stage.kernels.weight_memory import WeightMemory

NO_TOKEN = -1  # sampled from a row whose logits are not finite
NO_SLOT = -1
OUTPUT_COUNT = 2  # what one output adds to `SamplingTables.counts`
MASK_BITS = 32
NO_WINDOW = 2**31 - 1
LEAST_SHARE = 1e-20  # added to the sum of a row's shares of its experts, which may underflow

# Each row is (start, stop, plane, slot): consecutive rows of a pass are the tokens `start` to
# `stop` of the sequence in `slot`, and `plane` is the first KV layer of the part that they run.
# If the pool `has_reach`, a fifth column counts the tokens that all these rows see, even ahead.
AttentionSpans = NDArray[np.int32]


class LatentShape(NamedTuple):
    """What a token keeps in a layer of latent KV: its latent, its rotary key and its index key."""

    rank: int
    rope_dim: int
    index_heads: int = 0  # this and the next two are 0 without an indexer
    index_dim: int = 0
    top_k: int = 0

    @property
    def width(self) -> int:
        return self.rank + self.rope_dim + self.index_dim


class ModelShape(NamedTuple):
    """The sizes that kernels depend on, other than those of the weights."""

    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    vocab: int
    scale: float = 1.0
    windows: tuple[int, ...] = (NO_WINDOW,)
    kv_dtype: torch.dtype | None = None  # int8 or FP8, or else that of the activations
    page_shards: int = 1
    has_sinks: bool = False
    scales_queries: bool = False
    latent: LatentShape | None = None
    states: StateLayout | None = None
    has_reach: bool = False
    rotates_by_row: bool = False
    tower: "ModelShape | None" = None
    adapter_rank: int = 0  # the highest, if adapters are served


@dataclass(frozen=True)
class KVPool:
    """The pool holds the KV pages. Each set of kernels has its own layout for a head's block."""

    pages: Tensor  # contiguous [pages, *PageLayout.shape]
    page_tables: Tensor  # int32 [cache groups, slots, pages of the longest sequence]
    cos_sin_cache: Tensor  # float32 [tables, positions, 2, head_dim / 2]: cosines, then sines
    heads: int  # query heads
    windows: tuple[int, ...]  # each that some layer has
    has_sinks: bool = False
    states: StatePool | None = None
    has_reach: bool = False
    rotates_by_row: bool = False  # `cos_sin_cache` has a pass's rows in place of positions

    @property
    def is_latent(self) -> bool:
        """Whether a token has one vector of `head_dim`, in place of a key and a value."""
        return self.pages.shape[-3] == 1

    @property
    def kv_heads(self) -> int:
        return self.shards * self.shard_heads

    @property
    def shards(self) -> int:
        return self.pages.shape[1]

    @property
    def shard_heads(self) -> int:
        return self.pages.shape[3]

    @property
    def layers(self) -> int:
        return self.pages.shape[2]

    @property
    def head_dim(self) -> int:
        return self.pages.shape[-1] - (SCALE_BYTES if self.is_quantized else 0)

    @property
    def is_quantized(self) -> bool:
        return self.pages.itemsize == 1

    @property
    def kv_dtype(self) -> torch.dtype | None:
        """Return the type of 8-bit KV, or else None, as `ModelShape` has it."""
        return self.pages.dtype if self.is_quantized else None

    @property
    def elements(self) -> Tensor:
        """View the keys and values without scales: like `pages`, but only `head_dim` wide."""
        stored = self.pages.flatten(-2)[..., : PAGE_TOKENS * self.head_dim]
        return torch.unflatten(stored, -1, (PAGE_TOKENS, self.head_dim))

    @property
    def scales(self) -> Tensor:
        """View the scales of 8-bit KV. A head's 16 scales are stored after its 16 tokens."""
        return self.pages.flatten(-2)[..., PAGE_TOKENS * self.head_dim :].view(torch.float32)

    @property
    def zero_page(self) -> int:
        """Return the page that stands in for freed ones. A kernel may multiply its values by 0."""
        return len(self.pages) - 2

    @property
    def scratch_page(self) -> int:
        """Return the page that padding rows write to. It is never allocated to a sequence."""
        return len(self.pages) - 1

    @property
    def scratch_slot(self) -> int:
        """Return the slot of padding rows, whose page table starts with the scratch page."""
        return self.page_tables.shape[1] - 1


class SamplingTables(NamedTuple):
    """Each table has rows for every slot, which are filled only for a request that needs them."""

    counts: Tensor  # int32 [slots, vocab]: `OUTPUT_COUNT` for each output, plus 1 if in the prompt
    biases: Tensor  # float32 [slots, vocab]
    masks: Tensor  # int32 [slots * ring, vocab / 32]: a token may be chosen if its bit is set

    @classmethod
    def allocate(
        cls, slots: int, vocab: int, device: torch.device, ring: int = 1
    ) -> "SamplingTables":
        """Allocate the tables. A slot has `ring` masks, one for each token of a round of drafts."""
        return cls(
            torch.empty(slots, vocab, dtype=torch.int32, device=device),
            torch.empty(slots, vocab, dtype=torch.float32, device=device),
            torch.empty(slots * ring, -(-vocab // MASK_BITS), dtype=torch.int32, device=device),
        )


class SamplingMetadata(NamedTuple):
    """Each tensor has an entry for every row, in float32 or int64."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    penalty_slot: Tensor  # of its counts and biases, or `NO_SLOT`
    mask_slot: Tensor  # its row of the masks, or `NO_SLOT`
    key: Tensor  # from `noise.key`
    num_drafts: Tensor  # the rows up to this one whose `input_token` is an output not yet counted
    input_token: Tensor


class LinearKind(StrEnum):
    PLAIN = "plain"
    SILU_GATED = "SiLU-gated"  # silu(gate) * up, from a weight with gate's rows and then up's
    GELU_GATED = "GELU-gated"  # likewise, with GELU's tanh form
    CLAMPED_GATED = "clamped-gated"  # likewise, with gate and up clamped and 1 added to up
    SQUARED_RELU = "squared-ReLU"
    GELU = "GELU"  # in its tanh form
    BRANCH = "branch"  # ends a residual branch, so its output is only for a `Branch`

    @property
    def is_gated(self) -> bool:
        return self in GATE_CURVES

    @property
    def has_activation(self) -> bool:
        return self not in (LinearKind.PLAIN, LinearKind.BRANCH)


# Each activation is x * sigmoid(a * x + b * x^3). These are a, b and the clamp's limit, if any.
GATE_CURVES = {
    LinearKind.SILU_GATED: (1.0, 0.0, 0.0),
    LinearKind.GELU_GATED: (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0.0),
    LinearKind.CLAMPED_GATED: (1.702, 0.0, 7.0),
}


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Embedding(Linear, Protocol):
    """An embedding can also be called as the LM head, so that tied weights are stored once."""

    def lookup(self, tokens: Tensor) -> Tensor:
        """Return the tokens' embeddings as float32."""


class Branch(NamedTuple):
    """A residual branch, which the next norm adds to the residual in the same kernel."""

    output: Tensor  # [rows, width], or [parts, rows, width] if the matmul left its sum in parts
    norm: "Norm | None" = None  # applies to the output, before it is added
    is_post_norm: bool = False  # the norm applies to the sum instead


class Norm(Protocol):
    def __call__(self, x: Tensor, add: Branch | None = None) -> Tensor:
        """Add the branch to `x` in place, and return the norm of each row of `x`.

        The branch's output may be overwritten.
        """


class QKNorm(NamedTuple):
    """An RMS norm of each head of q and k."""

    weights: Tensor  # float32 [2, head_dim]: for q, then for k
    eps: float


class AttentionSpec(NamedTuple):
    """All that may differ between the attention of two layers, or of two families."""

    scale: float
    window: int = NO_WINDOW  # the most tokens that a query attends to, its own included
    rope_table: int = 0  # an index into the pool's `cos_sin_cache`
    qk_norm: QKNorm | None = None
    cache_group: int = 0  # an index into the pool's `page_tables`
    query_table: int | None = None  # the queries' RoPE table, if it is not the keys'
    query_scales: Tensor | None = None  # float32 [heads * head_dim], for the rotated queries
    sinks: Tensor | None = None  # float32 [heads]: a score that joins the softmax, with no value

    @property
    def rope_tables(self) -> tuple[int, int]:
        """The tables of the queries and of the keys."""
        return self.rope_table if self.query_table is None else self.query_table, self.rope_table


class KeyNorm(NamedTuple):
    """An RMS norm of a key's first elements, or with a bias a layer norm."""

    weight: Tensor  # float32
    bias: Tensor | None
    eps: float


class SharedKey(NamedTuple):
    """Queries, with the one key that all their heads share. Rows and heads may be strided.

    A query is its plain part followed by its rotary one, and the key has the same two parts.
    """

    plain: Tensor  # [rows, heads, dim]
    rotary: Tensor  # [rows, heads, rope_dim]
    key: Tensor  # [rows, dim + rope_dim]
    norm: KeyNorm


class Attention(Protocol):
    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        """Normalise and rotate q and k, write k and v to their pages, and attend causally.

        `layer` counts within the pages of its cache group. A token attends to its own k and v as
        they are stored. `qkv` may be overwritten.
        """

    def store(self, qkv: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        """Do the first half of a call, for rows of a prompt, and return their rotated queries."""

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        """Do the second half. The queries must be contiguous."""

    def attend_latent(
        self, inputs: SharedKey, layer: int, scale: float, chosen: Tensor | None
    ) -> Tensor:
        """Normalise, rotate and store each row's key, and attend to all tokens or to those chosen.

        A key's plain part is also its value, so the result has the shape of `inputs.plain`.
        """

    def choose_tokens(self, inputs: SharedKey, weights: Tensor, layer: int, top_k: int) -> Tensor:
        """Store each row's index key, and return the positions of its `top_k` tokens, rising.

        A token's score is the sum over heads of `weights` times ReLU(query . key). In a tie the
        earlier token wins. A row that sees at most `top_k` tokens gets 0 to `top_k` - 1.
        """

    def recur(self, projected: Tensor, rates: Tensor, layer: int, spec: RecurrentSpec) -> Tensor:
        """Take the rows through a recurrent layer, up to and including its gated norm.

        `projected` has the channels and then the gates. `rates` has the logit of each value head's
        step size, and then those of beta. `layer` counts among the recurrent layers.
        """


class Routing(NamedTuple):
    """How a row chooses its experts, and the share of each in its output.

    An expert's share is the float32 softmax or sigmoid of its logit, and its score is that plus
    any bias. The highest scores win, and in a tie the first expert or group does.
    """

    top_k: int
    is_normalised: bool  # the chosen experts' shares are scaled to add up to 1
    is_sigmoid: bool = False
    groups: int = 1  # of neighbouring experts, each scored by the sum of its best two
    top_groups: int = 1  # within which a row chooses
    scale: float = 1.0  # of the final shares
    bias: Tensor | None = None  # float32 [experts]


class Experts(Protocol):
    def __call__(self, x: Tensor, logits: Tensor, /) -> Tensor:
        """Return the sum of the outputs of each row's chosen experts, weighted by their shares."""


class Loop(Protocol):
    def __call__(self, state: Tensor, attention: Attention, /) -> Tensor: ...


class Kernels(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def memory(self) -> WeightMemory: ...

    def linear(self, weight: Weight, bias: Tensor | None, kind: LinearKind) -> Linear:
        """Build a linear layer from an [out, in] weight that still has the checkpoint's dtype."""

    def float32_linear(self, weight: Weight) -> Linear:
        """Build a linear layer whose weight, arithmetic and outputs are float32 in any dtype."""

    def experts(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        routing: Routing,
        activation: LinearKind,
        biases: tuple[Tensor, Tensor] | None = None,
        deltas: tuple[PairDeltas, PairDeltas] | None = None,
    ) -> Experts:
        """Build `count` MLPs, from the weights of each one's two matmuls as they are read.

        The experts' weights for one matmul have the same form: type, bits, group size, type of
        scales, and whether there are zeros and an input order. Biases are [experts, outputs].
        `deltas` add to the two matmuls, the first before its activation.
        """

    def head_linear(self, weights: Sequence[Weight]) -> Linear:
        """Build a layer with a weight for each head, from and to a strided [rows, heads, dim]."""

    def embedding(self, weight: Weight | LazyWeight) -> Embedding: ...

    def adapters(self, tables: AdapterTables) -> AddDeltas: ...

    def activate(self, x: Tensor, kind: LinearKind) -> Tensor:
        """Apply the activation that a matmul of this kind would."""

    def allocate_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def norm(self, weight: Tensor, eps: float, bias: Tensor | None = None) -> Norm:
        """Build an RMS norm, or with a bias a layer norm, which cannot be that of a `Branch`."""

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> Tensor:
        """Return `x` times the sigmoid of a logit for each element, or of one for each row."""

    def build_attn_metadata(
        self, pool: KVPool, spans: AttentionSpans, rows: int, is_decode: bool
    ) -> NDArray[np.int32]:
        """Build one pass's attention metadata on the host. Rows beyond the spans are padding.

        `is_decode` promises that every span is one row, and that no two share a slot.
        """

    def attention(
        self, pool: KVPool, attn_metadata: Tensor, is_decode: bool, state_rows: Tensor | None = None
    ) -> Attention: ...

    def copy_kv(self, pool: KVPool, copies: Tensor, layers: int) -> None:
        """Copy tokens' KV from one plane of `layers` layers to the planes that follow it.

        Each int32 row of `copies` is (page, token in the page, first source layer, planes to fill).
        """

    def communicate(self, collective: Callable[..., None], *tensors: Tensor) -> None:
        """Call a collective on tensors, in order with the kernels, also in a captured loop."""

    def capture(self, loop: Loop) -> Loop:
        """Return an equivalent of `loop` that may be faster.

        `loop` must not read tensor values on the host. A result is valid only until the next call.
        """

    def sample(
        self,
        logits: Tensor,
        metadata: SamplingMetadata,
        tables: SamplingTables,
        kept: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return each row's token, sampled by Gumbel-max, and the log-sum-exp of its raw logits.

        Biases apply first, then penalties, the mask, temperature, min-p, top-k and top-p. The last
        two each keep the smallest set of likeliest tokens that reaches their bound, and all tokens
        that tie with its last.

        `kept`, in float32, gets the logits after all of those but temperature, with minus infinity
        for the tokens that are cut. A row of temperature 0 has no cuts after the mask.
        """
