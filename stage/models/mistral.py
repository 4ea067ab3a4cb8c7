"""Mistral: Llama with a sliding window, which applies unless the config sets it to null."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stage.models.config import ModelConfig, read_llama_fields, size
from stage.models.llama import Llama


class Mistral(Llama):
    @staticmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        config = read_llama_fields({**raw, "use_sliding_window": False})
        window = size({"sliding_window": 4096, **raw}, "sliding_window", config.max_positions)
        return replace(config, sliding_window=window)
