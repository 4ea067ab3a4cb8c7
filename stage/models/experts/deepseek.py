"""DeepSeek V3: latent KV, and experts that are chosen in groups. V3.2 adds an indexer."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from stage.kernels.base import Attention, Branch, LatentShape, Routing
from stage.layers.draft_layer import DraftNames
from stage.layers.experts import ExpertsConfig
from stage.layers.latent import LatentAttention, LatentConfig
from stage.layers.rope import rope_fields, yarn_sharpness
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, flag, for_each_layer, invalid, number, require, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama, LlamaLayer

_DEFAULTS = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "q_lora_rank": 1536}
_DEFAULTS |= {"first_k_dense_replace": 3, "max_position_embeddings": 4096}
_SPARSE_TYPES = "indexed_attention", "deepseek_sparse_attention"


def read_routing(raw: RawConfig) -> Routing:
    return Routing(
        top_k=size(raw, "num_experts_per_tok", 8),
        is_normalised=flag({"norm_topk_prob": True, **raw}, "norm_topk_prob"),
        is_sigmoid=True,
        groups=size(raw, "n_group", 1),
        top_groups=size(raw, "topk_group", 1),
        scale=number(raw, "routed_scaling_factor", 1),
    )


def draft_names(config: ModelConfig) -> DraftNames:
    names = "enorm", "hnorm", "eh_proj", "shared_head.norm"
    return DraftNames._make(f"model.layers.{config.num_layers}.{name}" for name in names)


def with_experts(config: ModelConfig, raw: RawConfig) -> ModelConfig:
    """Read the experts, as DeepSeek V3 and its descendants describe them."""
    require(raw, "scoring_func", "sigmoid")
    require(raw, "topk_method", "noaux_tc")
    require(raw, "moe_layer_freq", 1)
    first = size(raw, "first_k_dense_replace", 1, least=0)
    width = size(raw, "moe_intermediate_size")
    usual = ["dense" if i < first else "sparse" for i in range(config.num_layers)]
    kinds = for_each_layer(raw, "mlp_layer_types", usual, ("dense", "sparse"))
    experts = ExpertsConfig(
        count=size(raw, "n_routed_experts", raw.get("num_experts")),
        width=width,
        routing=read_routing(raw),
        layers=tuple(i for i, kind in enumerate(kinds) if kind == "sparse"),
        shared_width=width * size(raw, "n_shared_experts", 1, least=0),
        bias_name="gate.e_score_correction_bias",
    )
    return replace(config, experts=experts)


def with_indexer(
    config: ModelConfig, raw: RawConfig, layers: Sequence[int], is_interleaved: bool
) -> ModelConfig:
    """Give these layers an indexer. `is_interleaved` says how the family stores its RoPE pairs."""
    assert config.latent is not None
    require(raw, "rope_interleave", True)
    require(raw, "indexer_rope_interleave", is_interleaved)
    for_each_layer(raw, "layer_types", [_SPARSE_TYPES[0]] * config.num_layers, _SPARSE_TYPES)
    shape = config.latent.shape._replace(
        index_heads=size(raw, "index_n_heads"),
        index_dim=size(raw, "index_head_dim", 128),
        top_k=size(raw, "index_topk", 2048),
    )
    if shape.index_dim < shape.rope_dim:
        raise invalid("index_head_dim", shape.index_dim, "at least qk_rope_head_dim")
    latent = replace(
        config.latent,
        shape=shape,
        query_rank=size(raw, "q_lora_rank"),
        is_index_interleaved=is_interleaved,
        indexed_layers=tuple(layers),
    )
    return replace(config, latent=latent)


def read_latent_fields(raw: RawConfig) -> ModelConfig:
    rope_dim, plain_dim = size(raw, "qk_rope_head_dim", 64), size(raw, "qk_nope_head_dim")
    if rope_dim % 2:
        raise invalid("qk_rope_head_dim", rope_dim, "an even number")
    config = read_llama_fields({**raw, "head_dim": rope_dim, "num_key_value_heads": 1})
    rope, scale = rope_fields(raw), (plain_dim + rope_dim) ** -0.5
    is_scaled = (rope.get("rope_type") or rope.get("type")) not in (None, "default")
    if is_scaled and rope.get("mscale_all_dim"):
        scale *= yarn_sharpness(number(rope, "factor"), number(rope, "mscale_all_dim")) ** 2
    latent = LatentConfig(
        shape=LatentShape(size(raw, "kv_lora_rank", 512), rope_dim),
        hidden=config.hidden_size,
        heads=config.num_heads,
        query_rank=size(raw, "q_lora_rank", 0, least=0),
        plain_dim=plain_dim,
        value_dim=size(raw, "v_head_dim"),
        has_bias=config.qkv_bias,
        is_interleaved=flag({"rope_interleave": True, **raw}, "rope_interleave"),
    )
    attention = tuple(replace(each, scale=scale) for each in config.attention)
    return with_experts(replace(config, attention=attention, latent=latent), raw)


class DeepseekLayer(LlamaLayer):
    def load_attention(self, config: ModelConfig, weights: WeightLoader, name: str) -> None:
        assert config.latent is not None
        own = config.attention[self.index]
        self.kv_layer = config.cache_groups.places[self.index].layer
        self.latent_attention = LatentAttention(weights, name, config.latent, own, self.index)

    def attend(self, x: Tensor, attention: Attention) -> Branch:
        """Attend with no earlier layer's choice of tokens, as a draft layer does."""
        return Branch(self.latent_attention(x, attention, self.kv_layer, None)[0])


class DeepseekV3(Llama):
    layer_type = DeepseekLayer
    layers: Sequence[DeepseekLayer]
    draft_names = staticmethod(draft_names)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        config = read_latent_fields({**_DEFAULTS, **raw}).without_windows(raw)
        require(raw, "head_dim", config.head_dim)
        return config

    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        branch = chosen = None
        for layer in self.layers:
            x = layer.before_attention(state, add=branch)
            attended, chosen = layer.latent_attention(x, attention, layer.kv_layer, chosen)
            branch = layer.mlp(layer.before_mlp(state, add=Branch(attended)))
        assert branch is not None
        return self.end_loop(state, branch)


class DeepseekV32(DeepseekV3):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        raw = {**_DEFAULTS, "max_position_embeddings": 163840, **raw}
        config = read_latent_fields(raw)
        return with_indexer(config, raw, range(config.num_layers), is_interleaved=False)
