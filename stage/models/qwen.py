"""Qwen2 and Qwen3: Llama with biases on q, k and v, or with a norm on each head of q and k."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stage.models.config import ModelConfig, read_llama_fields
from stage.models.llama import Llama


class Qwen2(Llama):
    @staticmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        return replace(read_llama_fields(raw), qkv_bias=True, out_bias=False)


class Qwen3(Llama):
    @staticmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        return replace(read_llama_fields(raw), qk_norm=True)
