"""SmolLM3: Llama in which some layers have no RoPE."""

from dataclasses import replace

from stage.layers.rope import NO_ROPE
from stage.loading.fields import RawConfig, flag, listed, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama


class SmolLM3(Llama):
    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        config = read_llama_fields({"rope_theta": 2e6, "tie_word_embeddings": True, **raw})
        count, interval = config.num_layers, size(raw, "no_rope_layer_interval", 4)
        # In spite of its name, this list has 1 for a layer that does use RoPE.
        has_rope = listed(raw, "no_rope_layers", count) or [
            (i + 1) % interval for i in range(count)
        ]
        layers = zip(config.attention, has_rope, strict=False)
        attention = tuple(each if has else replace(each, rope=NO_ROPE) for each, has in layers)
        has_window = flag(raw, "use_sliding_window") and raw.get("sliding_window") is not None
        sliding = [has_window and each.rope is NO_ROPE for each in attention]
        return replace(config, attention=attention).with_windows(raw, sliding)
