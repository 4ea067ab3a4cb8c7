"""Gemma 3: four norms a layer, and windowed and full layers that each have their own RoPE."""

import math
from dataclasses import replace

from torch import Tensor

from stage.kernels.base import NO_WINDOW, Attention
from stage.layers.attention import FULL, SLIDING
from stage.layers.mlp import read_activation
from stage.layers.rope import Rope, read_rope
from stage.loading.fields import RawConfig, invalid, number, require_off, section, size
from stage.models.base import text_config, text_weight_name
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama, LlamaLayer
from stage.models.vision.siglip import Gemma3Tower

# Published configs leave out whatever has transformers' default.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "head_dim": 256,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
}
_READ_HERE = dict.fromkeys(["rope_parameters", "rope_scaling", "hidden_act"])


class Gemma3Layer(LlamaLayer):
    input_norms = "input_layernorm", "pre_feedforward_layernorm"
    output_norms = "post_attention_layernorm", "post_feedforward_layernorm"


class Gemma3Text(Llama):
    layer_type = Gemma3Layer
    overflows_float16 = True

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        require_off(raw, "attn_logit_softcapping", "final_logit_softcapping")
        require_off(raw, "use_bidirectional_attention")
        raw = {**_DEFAULTS, **raw}
        config, period = read_llama_fields(raw | _READ_HERE), size(raw, "sliding_window_pattern", 6)
        config = config.with_windows(raw, [(i + 1) % period > 0 for i in range(config.num_layers)])
        full, sliding = _read_ropes(raw, config)
        scale = number(raw, "query_pre_attn_scalar", 256) ** -0.5
        attention = tuple(
            replace(each, scale=scale, rope=full if each.window == NO_WINDOW else sliding)
            for each in config.attention
        )
        config = replace(config, max_positions=max(config.max_positions, full.context))
        activation = read_activation(raw, "hidden_activation")
        return replace(
            config, attention=attention, activation=activation, qk_norm=True, norm_offset=1
        )

    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor:
        return super().prelude(tokens, attention) * math.sqrt(self.config.hidden_size)


class Gemma3(Gemma3Text):
    tower_type = Gemma3Tower
    weight_name = staticmethod(text_weight_name)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        return Gemma3Text.read_config(text_config(raw))


def _read_ropes(raw: RawConfig, config: ModelConfig) -> tuple[Rope, Rope]:
    """Return the RoPE of the full layers, which alone is scaled, and that of the windowed ones."""
    both = section(raw, "rope_parameters")
    if both.keys() - {FULL, SLIDING}:
        raise invalid("rope_parameters", both, f"an object with {FULL} and {SLIDING}")
    full = {"rope_theta": raw.get("rope_theta", 1e6), **section(both, FULL)}
    sliding = {"rope_theta": raw.get("rope_local_base_freq"), **section(both, SLIDING)}
    full |= section(raw, "rope_scaling")
    full_rope = read_rope(full, config.head_dim, context=config.max_positions)
    if (full.get("rope_type") or full.get("type")) == "linear":  # the stated context includes it
        full_rope = replace(full_rope, context=0)
    return full_rope, read_rope(sliding, config.head_dim, context=config.max_positions)
