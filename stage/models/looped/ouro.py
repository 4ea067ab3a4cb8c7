"""Ouro: Llama's layers, looped, with a norm on each branch's output and an exit gate."""

from stage.kernels.quantization import widened
from stage.layers.exit_gate import linear_gate
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, size
from stage.models.config import ModelConfig
from stage.models.dense.llama import Llama, LlamaLayer
from stage.models.dense.qwen import read_qwen_fields


class OuroLayer(LlamaLayer):
    output_norms = "input_layernorm_2", "post_attention_layernorm_2"


class Ouro(Llama):
    layer_type = OuroLayer
    is_looped = has_gate = True

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        name = "model.early_exit_gate"
        row = widened(weights.stored_matrix(name, 1, config.hidden_size, has_bias=True))
        self.gate = linear_gate(weights.keep(row), weights.vector(f"{name}.bias", 1))

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return read_qwen_fields(raw, loops=size(raw, "total_ut_steps"))
