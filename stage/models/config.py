"""The sizes of a model, read from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stage.api import Costs, SetupError

_LLAMA3_KEYS = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"


@dataclass(frozen=True)
class ModelConfig:
    hidden_size: int
    intermediate_size: int
    num_layers: int  # in the loop
    loops: int  # as trained
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    eps: float
    rope_theta: float
    tie_embeddings: bool
    stored_dtype: str
    sliding_window: int | None = None  # applies to every layer
    prelude_layers: int = 0
    coda_layers: int = 0
    rope_llama3: tuple[float, ...] = ()  # the values of `_LLAMA3_KEYS`, if frequencies are scaled
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads or self.head_dim % 2:
            raise SetupError(
                f"config.json has {self.num_heads} heads of size {self.head_dim} over "
                f"{self.num_kv_heads} KV heads; the size must be even, "
                "and the KV heads must divide the heads"
            )

    @property
    def parameters(self) -> int:
        """Return the number of parameters in memory, but for small ones such as norms."""
        layers = self.prelude_layers + self.num_layers + self.coda_layers
        embeddings = (1 if self.tie_embeddings else 2) * self.vocab_size * self.hidden_size
        return layers * self._layer_parameters + embeddings

    @property
    def coda_cost(self) -> float:
        """Return the ratio of the weights that a token uses outside the loop to those inside."""
        outside = (self.prelude_layers + self.coda_layers) * self._layer_parameters
        inside = self.num_layers * self._layer_parameters
        return (outside + self.vocab_size * self.hidden_size) / inside

    def guess_costs(self, element_bytes: int) -> Costs:
        """Estimate the costs on one fast CPU core, for use until batches have been timed."""
        read_s, multiply_s = element_bytes / 40e9, 2 / 400e9
        weights = self.num_layers * self._layer_parameters
        width = 2 * self.num_layers * self.head_dim
        return Costs(
            coda=self.coda_cost * weights * read_s,
            loop=weights * read_s,
            row=weights * multiply_s,
            kv_read=width * self.num_kv_heads * read_s,
            attention=width * self.num_heads * multiply_s,
        )

    @property
    def _layer_parameters(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)


def read_llama_fields(raw: Mapping[str, Any], loops: int = 1) -> ModelConfig:
    """Read the fields that Llama and its descendants share, as transformers 4 or 5 writes them."""
    require(raw, "hidden_act", "silu")
    require_off(raw, "quantization_config")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise _unsupported("RoPE type", rope)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise _unsupported("RoPE type", rope_type)

    hidden, heads = size(raw, "hidden_size"), size(raw, "num_attention_heads")
    context = size(raw, "max_position_embeddings", 2048)
    # This window applies to only some layers. A context that fits within it makes it moot.
    if raw.get("use_sliding_window"):
        context = min(context, size(raw, "sliding_window", context))
    return ModelConfig(
        hidden_size=hidden,
        intermediate_size=size(raw, "intermediate_size"),
        num_layers=size(raw, "num_hidden_layers"),
        loops=loops,
        num_heads=heads,
        num_kv_heads=size(raw, "num_key_value_heads", heads),
        head_dim=size(raw, "head_dim", hidden // heads),
        vocab_size=size(raw, "vocab_size"),
        max_positions=context,
        eps=number(raw, "rms_norm_eps", 1e-6),
        rope_theta=number(rope, "rope_theta", number(raw, "rope_theta", 10000)),
        rope_llama3=tuple(number(rope, name) for name in _LLAMA3_KEYS if rope_type == "llama3"),
        tie_embeddings=bool(raw.get("tie_word_embeddings")),
        qkv_bias=bool(raw.get("attention_bias")),
        out_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        stored_dtype=stored_dtype(raw),
    )


def size(raw: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = default if raw.get(name) is None else raw[name]
    if type(value) is not int or value < 1:
        raise SetupError(f"{name} in config.json is {value!r}; set it to a positive whole number")
    return value


def number(raw: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = default if raw.get(name) is None else raw[name]
    if not isinstance(value, int | float) or not value > 0:
        raise SetupError(f"{name} in config.json is {value!r}; set it to a positive number")
    return float(value)


def stored_dtype(raw: Mapping[str, Any]) -> str:
    return str(raw.get("dtype") or raw.get("torch_dtype") or "float32")


def require(raw: Mapping[str, Any], name: str, supported: object) -> None:
    if raw.get(name) not in (None, supported):
        raise _unsupported(name, raw[name])


def require_off(raw: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if raw.get(name):
            raise _unsupported(name, raw[name])


def _unsupported(name: str, value: object) -> SetupError:
    return SetupError(f"{name} {value!r} in config.json is not supported; choose another model")
