"""Ouro: Llama's layers run several times, with a norm after each branch, and an exit gate."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stage.kernels.base import Attention, Branch
from stage.layers.exit_gate import linear_gate
from stage.layers.weight_loader import WeightLoader
from stage.models.config import ModelConfig, read_llama_fields, size
from stage.models.llama import Llama, LlamaLayer


class OuroLayer(LlamaLayer):
    def __init__(self, config: ModelConfig, weights: WeightLoader, index: int) -> None:
        super().__init__(config, weights, index)
        self.after_attention, self.after_mlp = (
            weights.norm(f"{self.name}.{norm}_2", config.hidden_size, config.eps)
            for norm in ("input_layernorm", "post_attention_layernorm")
        )

    def attend(self, x: Tensor, attention: Attention) -> Branch:
        return Branch(super().attend(x, attention).output, self.after_attention)

    def mlp(self, x: Tensor) -> Branch:
        return Branch(super().mlp(x).output, self.after_mlp)


class Ouro(Llama):
    layer_type = OuroLayer
    is_looped = has_gate = True

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        self.gate = linear_gate(
            weights.tensor("model.early_exit_gate.weight", 1, config.hidden_size),
            float(weights.tensor("model.early_exit_gate.bias", 1)),
            self.kernels.device,
        )

    @staticmethod
    def read_config(raw: Mapping[str, Any]) -> ModelConfig:
        return read_llama_fields(raw, loops=size(raw, "total_ut_steps"))
