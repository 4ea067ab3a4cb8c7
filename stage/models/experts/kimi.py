"""Kimi K2.5: DeepSeek V3's architecture, inside a checkpoint that can also see images."""

from stage.loading.fields import RawConfig, unsupported
from stage.models.base import text_config, text_weight_name
from stage.models.config import ModelConfig
from stage.models.experts.deepseek import DeepseekV3


class KimiK25(DeepseekV3):
    @staticmethod
    def weight_name(stored: str) -> str | None:
        """The layers are called blocks in a checkpoint that transformers has saved."""
        return text_weight_name(stored.replace("model.blocks.", "model.layers."))

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        text = text_config(raw)
        if (kind := text.get("model_type", "kimi_k2")) not in ("kimi_k2", "deepseek_v3"):
            raise unsupported("the text model", kind)
        return DeepseekV3.read_config(text)
