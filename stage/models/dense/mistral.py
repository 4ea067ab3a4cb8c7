"""Mistral: Llama with a sliding window. From Ministral 3 on, far queries are scaled up."""

from dataclasses import replace

from stage.layers.rope import rope_fields
from stage.loading.fields import RawConfig, number, size, unsupported
from stage.models.base import text_config, text_weight_name
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama

_GROWTH = "llama_4_scaling_beta"
_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 262144, "head_dim": 128}
_DEFAULT_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, _GROWTH: 0.1}
_DEFAULT_ROPE |= {"original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1}


class Mistral(Llama):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        raw = {"sliding_window": 4096, **raw}
        return read_llama_fields(raw).with_one_window(raw, is_free=True)


class Ministral3(Llama):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        raw = {**_DEFAULTS, **raw, "rope_parameters": raw.get("rope_parameters") or _DEFAULT_ROPE}
        fields = dict(rope_fields(raw))
        growth = 0 if fields.get(_GROWTH) == 0 else number(fields, _GROWTH)
        period = size(fields, "original_max_position_embeddings")
        del fields[_GROWTH]
        config = read_llama_fields({**raw, "rope_scaling": fields}).with_one_window(raw)
        if not growth:
            return config
        growing = replace(config.attention[0].rope, growth=growth, growth_period=period)
        attention = tuple(replace(each, query_rope=growing) for each in config.attention)
        return replace(config, attention=attention, scales_queries=True)


class Mistral3(Llama):
    """This is the text model of a checkpoint that can also see images."""

    weight_name = staticmethod(text_weight_name)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        text = text_config(raw)
        if (kind := text.get("model_type", "mistral")) not in (
            "mistral",
            "ministral",
            "ministral3",
        ):
            raise unsupported("the text model", kind)
        return (Ministral3 if kind == "ministral3" else Mistral).read_config(text)
