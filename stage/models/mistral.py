"""Mistral: Llama whose window is on whenever the config gives one."""

from collections.abc import Mapping
from typing import Any

from stage.models.config import ModelConfig, read_llama_fields
from stage.models.llama import Llama


class Mistral(Llama):
    @staticmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        return read_llama_fields({"sliding_window": 4096, **raw, "use_sliding_window": True})
