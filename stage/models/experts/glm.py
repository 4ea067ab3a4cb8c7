"""GLM: DeepSeek's experts, over plain attention in 4.5 to 4.7, and over sparse latent KV in 5."""

from dataclasses import replace

from stage.loading.fields import RawConfig, flag, for_each_layer, invalid, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama
from stage.models.experts.deepseek import (
    DeepseekV3,
    draft_names,
    read_latent_fields,
    with_experts,
    with_indexer,
)

_DEFAULTS_4 = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
}
_DEFAULTS_5 = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "routed_scaling_factor": 2.5,
}
_DEFAULTS_5 |= {"first_k_dense_replace": 3}
_OWN, _SHARED = "full", "shared"  # a layer has an indexer, or takes an earlier one's choice


class Glm4Moe(Llama):
    draft_names = staticmethod(draft_names)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        raw = {**_DEFAULTS_4, **raw}
        config = with_experts(read_llama_fields(raw, partial_rope=True).without_windows(raw), raw)
        return replace(config, out_bias=False, qk_norm=flag(raw, "use_qk_norm"))


class GlmMoeDsa(DeepseekV3):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        raw = {**_DEFAULTS_5, **raw}
        config = read_latent_fields(raw)
        kinds = _read_indexer_types(raw, config.num_layers)
        if kinds[0] != _OWN:
            raise invalid("indexer_types", kinds, f"a list that begins with {_OWN!r}")
        layers = [index for index, kind in enumerate(kinds) if kind == _OWN]
        return with_indexer(config, raw, layers, is_interleaved=True)


def _read_indexer_types(raw: RawConfig, layers: int) -> list[str]:
    """A list wins over a pattern, and that over a period."""
    period = max(1, size(raw, "index_topk_freq", 1, least=0))
    offset = size(raw, "index_skip_topk_offset", 2, least=0)
    periodic = [_SHARED if max(0, i - offset + 1) % period else _OWN for i in range(layers)]
    if isinstance(pattern := raw.get("index_topk_pattern"), str):
        pattern = [{"F": _OWN, "S": _SHARED}.get(letter, letter) for letter in pattern]
    name = "index_topk_pattern" if raw.get("indexer_types") is None else "indexer_types"
    return for_each_layer({**raw, "index_topk_pattern": pattern}, name, periodic, (_OWN, _SHARED))
