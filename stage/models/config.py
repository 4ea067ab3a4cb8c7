"""The sizes of a model, read from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stage.api import SetupError


@dataclass(frozen=True)
class ModelConfig:
    hidden: int
    intermediate: int
    layers: int
    loops: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    eps: float
    rope_theta: float
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    stored_dtype: str

    @property
    def kv_layers(self) -> int:
        """Each loop of each layer keeps its own keys and values."""
        return self.layers * self.loops

    @property
    def parameters(self) -> int:
        """Those kept in memory, norms aside. A tied head counts, since it is packed apart."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (self.layers * (attention + 3 * self.intermediate) + 2 * self.vocab)


def read_llama_fields(raw: Mapping[str, Any], loops: int = 1) -> ModelConfig:
    """Read the fields that Llama and its descendants share, as transformers 4 or 5 writes them."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    _require("RoPE type", rope.get("rope_type", rope.get("type", "default")), "default")
    _require("hidden_act", raw.get("hidden_act", "silu"), "silu")
    _require("quantization_config", raw.get("quantization_config"), None)
    _require("use_sliding_window", raw.get("use_sliding_window") or False, False)

    hidden, heads = size(raw, "hidden_size"), size(raw, "num_attention_heads")
    kv_heads = size(raw, "num_key_value_heads", heads)
    head_dim = size(raw, "head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise SetupError(
            f"config.json has {heads} heads of size {head_dim} over {kv_heads} KV heads; "
            "the size must be even, and the KV heads must divide the heads"
        )
    return ModelConfig(
        hidden=hidden,
        intermediate=size(raw, "intermediate_size"),
        layers=size(raw, "num_hidden_layers"),
        loops=loops,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=size(raw, "vocab_size"),
        context=size(raw, "max_position_embeddings", 2048),
        eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope_theta=float(rope.get("rope_theta") or raw.get("rope_theta") or 10000),
        tied=bool(raw.get("tie_word_embeddings")),
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        stored_dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
    )


def size(raw: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = default if raw.get(name) is None else raw[name]
    if type(value) is not int or value < 1:
        raise SetupError(f"{name} in config.json is {value!r}; set it to a positive whole number")
    return value


def _require(name: str, value: object, supported: object) -> None:
    if value != supported:
        raise SetupError(f"{name} {value!r} in config.json is not supported; choose another model")
