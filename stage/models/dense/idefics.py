"""Idefics3, as which SmolVLM is published: Llama behind a SigLIP tower."""

from stage.loading.fields import RawConfig, require
from stage.models.base import text_config, text_weight_name
from stage.models.config import ModelConfig
from stage.models.dense.llama import Llama
from stage.models.vision.siglip import Idefics3Tower


class Idefics3(Llama):
    tower_type = Idefics3Tower
    weight_name = staticmethod(text_weight_name)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        require(text := text_config(raw, is_tied=False), "model_type", "llama")
        return Llama.read_config(text)
