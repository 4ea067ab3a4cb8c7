"""The sizes of a model, read from its config.json."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from stage.api import SetupError
from stage.cache.groups import CacheGroups
from stage.cache.layout import KVLayers, PageLayout
from stage.kernels.base import AttentionSpec, LinearKind, QKNorm
from stage.layers.attention import LayerAttention, read_windows
from stage.layers.experts import ExpertsConfig
from stage.layers.latent import LatentConfig
from stage.layers.mlp import read_activation
from stage.layers.recurrent import RecurrentConfig
from stage.layers.rope import Rope, read_rope, rope_fields
from stage.loading.fields import RawConfig, flag, invalid, number, require, require_off, size
from stage.models.vision.config import TowerConfig


@dataclass(frozen=True)
class ModelConfig:
    hidden_size: int
    intermediate_size: int
    num_layers: int  # in the loop
    loops: int  # as trained
    num_heads: int
    num_kv_heads: int
    head_dim: int  # with latent KV, only the part that is rotated
    vocab_size: int
    max_positions: int
    eps: float
    tie_embeddings: bool
    stored_dtype: str
    # Of each layer that attends: the prelude's, the loop's, the coda's and the draft layer.
    attention: tuple[LayerAttention, ...] = field(repr=False)
    activation: LinearKind = LinearKind.SILU_GATED
    experts: ExpertsConfig | None = None
    latent: LatentConfig | None = None
    recurrent: RecurrentConfig | None = None
    attention_layers: tuple[int, ...] = ()  # those that attend, unless all do
    has_draft_layer: bool = False  # which is loaded; it counts as the layer after the last
    tower: TowerConfig | None = None  # which is loaded
    prelude_layers: int = 0
    coda_layers: int = 0
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    has_sinks: bool = False
    scales_queries: bool = False  # by their position, or by weights
    norm_offset: float = 0  # added to every norm's weight

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads or self.head_dim % 2:
            raise SetupError(
                f"config.json has {self.num_heads} heads of size {self.head_dim} over "
                f"{self.num_kv_heads} KV heads; the size must be even, "
                "and the KV heads must divide the heads"
            )
        if len(lengths := {rope.short_context for rope in self.ropes} - {0}) > 1:
            raise invalid("original_max_position_embeddings", sorted(lengths), "one for all layers")

    @property
    def ropes(self) -> list[Rope]:
        ropes = (rope for layer in self.attention for rope in (layer.rope, layer.query_rope))
        return list(filter(None, dict.fromkeys(ropes)))

    @property
    def short_context(self) -> int:
        """The longest sequence that takes LongRoPE's short factors, or 0 with any other RoPE."""
        return max(rope.short_context for rope in self.ropes)

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(sorted({layer.window for layer in self.attention}))

    @cached_property
    def cache_groups(self) -> CacheGroups:
        """The paged groups. A draft layer has its place as a coda's layer would."""
        kinds, first = [layer.cache_kind for layer in self.attention], self.prelude_layers
        end = len(kinds) - self.coda_layers - self.has_draft_layer
        return CacheGroups.of(kinds[first:end], prelude=kinds[:first], coda=kinds[end:])

    def page_layout(self, layers: KVLayers, heads: int, element: int, shards: int) -> PageLayout:
        """Return the layout of a page of so many KV heads, with elements of so many bytes."""
        if self.latent:
            return PageLayout(layers.total, heads, self.latent.shape.width, element, vectors=1)
        return PageLayout(layers.total, heads, self.head_dim, element, shards)

    def short_context_within(self, max_model_len: int) -> int:
        """Return the length past which LongRoPE changes its factors, or 0 if they never change."""
        return self.short_context if self.short_context < max_model_len else 0

    def attention_index(self, layer: int) -> int:
        """Return a layer's index among those that attend."""
        return self.attention_layers.index(layer) if self.attention_layers else layer

    def with_recurrent(self, own: RecurrentConfig, attending: tuple[int, ...], key: str) -> Self:
        """Say which layers are recurrent and which attend, as the config's `key` has it."""
        if not attending:
            raise SetupError(f"{key} in config.json has no attention layer; choose another model")
        attention, recurrent = self.attention[: len(attending)], own if own.layers else None
        return replace(self, attention=attention, attention_layers=attending, recurrent=recurrent)

    def with_draft_layer(self) -> Self:
        """Add a layer after the last, which attends and has any experts and indexer."""
        index, experts, latent = self.num_layers, self.experts, self.latent
        if latent and latent.indexed_layers:
            latent = replace(latent, indexed_layers=(*latent.indexed_layers, index))
        return replace(
            self,
            has_draft_layer=True,
            attention=(*self.attention, self.attention[-1]),
            attention_layers=self.attention_layers and (*self.attention_layers, index),
            experts=experts and replace(experts, layers=(*experts.layers, index)),
            latent=latent,
        )

    def attention_spec(self, layer: int, qk_norm: QKNorm | None = None) -> AttentionSpec:
        own, group = self.attention[layer], self.cache_groups.places[layer].group
        table, of_queries = self.ropes.index(own.rope), own.query_rope
        query_table = self.ropes.index(of_queries) if of_queries else None
        return AttentionSpec(own.scale, own.window, table, qk_norm, group, query_table)

    def with_windows(self, raw: RawConfig, sliding: Sequence[bool], is_free: bool = True) -> Self:
        """Give a window to the layers that `layer_types` names, or else to these."""
        pairs = zip(self.attention, read_windows(raw, sliding, is_free), strict=True)
        return replace(self, attention=tuple(replace(each, window=w) for each, w in pairs))

    def with_one_window(self, raw: RawConfig, is_free: bool = False) -> Self:
        """Give every layer the config's window, unless that is null."""
        sliding = [raw.get("sliding_window") is not None] * self.num_layers
        return self.with_windows(raw, sliding, is_free)

    def without_windows(self, raw: RawConfig) -> Self:
        """Refuse `layer_types` that name a window, in a family that has none."""
        return self.with_one_window({**raw, "sliding_window": None})

    def check_kv_dtype(self, kind: str) -> None:
        if self.latent and kind != "auto":
            raise SetupError(
                f"--kv-cache-dtype {kind} is not supported with latent KV, which this model has; "
                "leave it out"
            )

    def check_degree(self, degree: int, input_multiple: int) -> None:
        """Refuse a number of ranks among which the model cannot be split evenly."""
        heads, kv_heads, experts = self.num_heads, self.num_kv_heads, self.experts
        widths = {"attention": heads * (self.latent.value_dim if self.latent else self.head_dim)}
        if not experts or len(experts.layers) - self.has_draft_layer < self.num_layers:
            widths["MLP"] = self.intermediate_size
        if experts:
            widths["expert"] = experts.width
        key_heads = self.recurrent.shape.key_heads if self.recurrent else heads
        degrees = [1] + [
            n
            for n in range(2, heads + 1)
            if heads % n == key_heads % n == 0
            and max(n, kv_heads) % min(n, kv_heads) == 0
            and not any(width % (n * input_multiple) for width in widths.values())
        ]
        if degree not in degrees:
            sizes = "".join(f", an {name} width of {width}" for name, width in widths.items())
            sizes += f", {key_heads} recurrent key heads" if self.recurrent else ""
            groups = f", quantised in runs of {input_multiple}" if input_multiple > 1 else ""
            raise SetupError(
                f"a tensor-parallel degree of {degree} does not divide this model, which has "
                f"{heads} heads, {kv_heads} KV heads{sizes}{groups}; "
                f"choose one of: {', '.join(map(str, degrees))}"
            )


def read_llama_fields(raw: RawConfig, loops: int = 1, partial_rope: bool = False) -> ModelConfig:
    """Read the fields that Llama and its descendants share. No layer has a window yet."""
    require_off(raw, "per_layer_config")
    require(raw, "is_causal", True)
    hidden, heads = size(raw, "hidden_size"), size(raw, "num_attention_heads")
    head_dim, layers = size(raw, "head_dim", hidden // heads), size(raw, "num_hidden_layers")
    context = size(raw, "max_position_embeddings", 2048)
    rope = read_rope(rope_fields(raw), head_dim - head_dim % 2, context, partial_rope)
    return ModelConfig(
        hidden_size=hidden,
        intermediate_size=size(raw, "intermediate_size"),
        num_layers=layers,
        loops=loops,
        num_heads=heads,
        num_kv_heads=size(raw, "num_key_value_heads", heads),
        head_dim=head_dim,
        vocab_size=size(raw, "vocab_size"),
        max_positions=max(context, rope.context),
        eps=number(raw, "rms_norm_eps", 1e-6),
        attention=(LayerAttention(rope, head_dim**-0.5),) * layers,
        activation=read_activation(raw),
        tie_embeddings=flag(raw, "tie_word_embeddings"),
        qkv_bias=flag(raw, "attention_bias"),
        out_bias=flag(raw, "attention_bias"),
        mlp_bias=flag(raw, "mlp_bias"),
        stored_dtype=stored_dtype(raw),
    )


def stored_dtype(raw: RawConfig) -> str:
    return str(raw.get("dtype") or raw.get("torch_dtype") or "float32")
