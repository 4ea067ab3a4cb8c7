"""Multi-head latent attention, in which a token keeps one compressed vector for all heads.

The projections that would expand that vector into keys and values are applied to the queries and to
the outputs instead. An *indexer* may first choose the tokens to which each row attends.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stage.kernels.base import Attention, KeyNorm, LatentShape, LinearKind, SharedKey
from stage.kernels.quantization import widened
from stage.layers.adapters import Projection
from stage.layers.attention import LayerAttention
from stage.layers.weight_loader import WeightLoader

_EPS = 1e-6  # of these norms, whatever the config says of the others


@dataclass(frozen=True)
class LatentConfig:
    shape: LatentShape
    hidden: int
    heads: int
    query_rank: int  # 0 if the queries are not compressed
    plain_dim: int  # the part of a head's query that is not rotated
    value_dim: int
    has_bias: bool
    is_interleaved: bool  # as RoPE's pairs are stored
    is_index_interleaved: bool = False
    indexed_layers: tuple[int, ...] = ()  # any other takes the choice of the last of these


class LatentAttention:
    """Every rank compresses and chooses alike, and has its share of the heads."""

    def __init__(
        self,
        weights: WeightLoader,
        name: str,
        config: LatentConfig,
        own: LayerAttention,
        index: int,
    ) -> None:
        self._config, self._scale = config, own.scale
        pairs = own.rope.element_order(config.shape.rope_dim, config.is_interleaved)
        self._load_compression(weights, name, pairs)
        self._load_heads(weights, name, pairs)
        self._indexer = None
        if index in config.indexed_layers:
            self._indexer = _Indexer(weights, f"{name}.indexer", config, own)

    def _load_compression(self, weights: WeightLoader, name: str, pairs: Tensor) -> None:
        """Build one matmul that gives any compressed queries, and then the key."""
        config, rank, query_rank = self._config, self._config.shape.rank, self._config.query_rank
        outputs, self._query_norm = {}, None
        if query_rank:
            outputs[f"{name}.q_a_proj"] = query_rank, torch.arange(query_rank)
            self._query_norm = weights.norm(f"{name}.q_a_layernorm", query_rank, _EPS)
        rows = torch.cat([torch.arange(rank), rank + pairs])
        outputs[f"{name}.kv_a_proj_with_mqa"] = len(rows), rows
        self._compress = weights.split_by_output(
            outputs, config.hidden, LinearKind.PLAIN, config.has_bias
        )
        self._key_norm = KeyNorm(weights.vector(f"{name}.kv_a_layernorm.weight", rank), None, _EPS)

    def _load_heads(self, weights: WeightLoader, name: str, pairs: Tensor) -> None:
        config = self._config
        hidden, heads = config.hidden, config.heads
        plain, value = config.plain_dim, config.value_dim
        q_proj = f"{name}.q_b_proj" if config.query_rank else f"{name}.q_proj"
        queries = {q_proj: (heads, torch.cat([torch.arange(plain), plain + pairs]))}
        self._q_proj = weights.split_by_heads(queries, config.query_rank or hidden, bias=False)
        whole = f"{name}.kv_b_proj", heads * (plain + value), config.shape.rank
        kv_b = weights.matrix(*whole)
        firsts = [head * (plain + value) for head in weights.ranks.partition.of(heads)]
        # Low bits are widened, since their groups would lie across the rows of the transpose.
        to_keys = [widened(kv_b[first : first + plain]).T for first in firsts]
        to_values = [kv_b[first + plain : first + plain + value] for first in firsts]
        key_rows, value_rows = torch.arange(plain + value).tensor_split([plain])
        keys = [Projection(*whole, first + key_rows, is_transposed=True) for first in firsts]
        values = [Projection(*whole, first + value_rows) for first in firsts]
        self._absorb_keys = weights.head_linear(to_keys, keys)
        self._expand_values = weights.head_linear(to_values, values)
        self._o_proj = weights.split_by_input(
            f"{name}.o_proj", hidden, heads * value, config.has_bias
        )

    def __call__(
        self, x: Tensor, attention: Attention, layer: int, chosen: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the branch's output and the chosen tokens, which may be an earlier layer's."""
        config, compressed = self._config, self._compress(x)
        key, source = compressed[:, config.query_rank :], x
        if self._query_norm:
            source = self._query_norm(compressed[:, : config.query_rank].contiguous())
        if self._indexer:
            chosen = self._indexer(x, source, attention, layer)
        plain, rotary = _parts(self._q_proj(source), config.plain_dim, config.shape.rope_dim)
        inputs = SharedKey(self._absorb_keys(plain), rotary, key, self._key_norm)
        attended = attention.attend_latent(inputs, layer, self._scale, chosen)
        return self._o_proj(self._expand_values(attended).flatten(1)), chosen


class _Indexer:
    def __init__(
        self, weights: WeightLoader, name: str, config: LatentConfig, own: LayerAttention
    ) -> None:
        _, rope, heads, dim, _ = self._shape = config.shape
        # The rotary part is stored first, and kernels take it last.
        pairs = own.rope.element_order(rope, config.is_index_interleaved)
        order = torch.cat([torch.arange(rope, dim), pairs])
        query_rows = (torch.arange(heads)[:, None] * dim + order).flatten()
        queries = {f"{name}.wq_b": (heads * dim, query_rows)}
        self._q_proj = weights.split_by_output(queries, config.query_rank, LinearKind.PLAIN, False)
        outputs = {f"{name}.wk": (dim, order), f"{name}.weights_proj": (heads, torch.arange(heads))}
        self._key_and_weights = weights.split_by_output(
            outputs, config.hidden, LinearKind.PLAIN, False
        )
        weight = weights.vector(f"{name}.k_norm.weight", dim, order)
        self._norm = KeyNorm(weight, weights.vector(f"{name}.k_norm.bias", dim, order), _EPS)

    def __call__(self, x: Tensor, compressed: Tensor, attention: Attention, layer: int) -> Tensor:
        """Scores are left without their constant factors, which change no choice."""
        _, rope, heads, dim, top_k = self._shape
        key, head_weights = self._key_and_weights(x).split_with_sizes([dim, heads], dim=1)
        plain, rotary = _parts(self._q_proj(compressed), dim - rope, rope)
        inputs = SharedKey(plain, rotary, key, self._norm)
        return attention.choose_tokens(inputs, head_weights, layer, top_k)


def _parts(queries: Tensor, plain: int, rotary: int) -> tuple[Tensor, ...]:
    """View each head's plain part, and its rotary one."""
    return queries.view(len(queries), -1, plain + rotary).split_with_sizes([plain, rotary], dim=2)
