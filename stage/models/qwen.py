"""Qwen2 and Qwen3: Llama with biases on q, k and v, or with a norm on each head of q and k."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from stage.kernels.base import Attention
from stage.layers.weight_loader import WeightLoader
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.llama import Llama, LlamaLayer


class Qwen2(Llama):
    @staticmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        return replace(read_llama_fields(raw), qkv_bias=True, out_bias=False)


class Qwen3Layer(LlamaLayer):
    def __init__(self, config: ModelConfig, weights: WeightLoader, index: int) -> None:
        super().__init__(config, weights, index)
        self.head_dim = config.head_dim
        self.heads = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        self.head_norms = [
            weights.norm(f"{self.name}.self_attn.{name}", config.head_dim, config.eps)
            for name in ("q_norm", "k_norm")
        ]

    def attend(self, x: Tensor, attention: Attention) -> Tensor:
        qkv = self.qkv_proj(x)
        q, k, _ = qkv.unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        for heads, norm in zip((q, k), self.head_norms, strict=True):
            heads.copy_(norm(heads.flatten(0, 1).contiguous()).view_as(heads))
        return self.o_proj(attention(qkv, self.index))


class Qwen3(Llama):
    layer_type = Qwen3Layer
