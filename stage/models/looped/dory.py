"""Dory: layers before and after a loop that is fed its input every time, on states of unit length.

A branch does not add to the state, but moves it a share of the way to its own output. A token's
state is that hidden state, followed by the loop's input.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stage.kernels.base import NO_WINDOW, Attention, Branch, Linear, LinearKind, Norm, QKNorm
from stage.kernels.reference import activate
from stage.layers.adapters import Projection
from stage.layers.attention import FULL, SLIDING
from stage.layers.rope import Rope, read_rope
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, invalid, listed, number, require, section, size
from stage.models.base import Model
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import load_separate_qkv

_EPS = 1e-6  # added to a sum of squares, and not to their mean
_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 8192, "sliding_window": 1024}
_DEFAULTS |= {"num_key_value_heads": 4, "num_hidden_layers": 36}
_DEFAULT_ROPES = {FULL: {"rope_theta": 1e7}, SLIDING: {"rope_theta": 1e4}}
# Published weights count attention and the MLP as two layers.
_HALF_LAYER = re.compile(r"layers\.(\d+)\.(mixer|attn_alpha|mlp_alpha)\b")
_RATES = {"attn_alpha": "lambda_1", "mlp_alpha": "lambda_2"}


@dataclass(frozen=True)
class DoryConfig(ModelConfig):
    scale_unit: float = 1  # the stored value of a learned scale that has its initial size
    initial_rate: float = 1


def _unit_norm(weights: WeightLoader, factors: Tensor) -> Norm:
    """Build a norm that scales a row to unit length, and then multiplies it by the factors."""
    return weights.kernels.norm(factors * len(factors) ** -0.5, _EPS / len(factors))


def _unit_norm_across(weights: WeightLoader, width: int) -> Linear:
    own = torch.full([len(weights.ranks.partition.of(width))], width**-0.5)
    return weights.ranks.norm_across(own, _EPS / width)


class DoryAttention:
    def __init__(self, config: DoryConfig, weights: WeightLoader, index: int) -> None:
        name, order = f"model.layers.{index}.self_attn", torch.arange(config.head_dim)
        hidden, heads, dim = config.hidden_size, config.num_heads, config.head_dim
        own, gates = weights.ranks.own_heads(heads, order), {f"{name}.gate_proj": (heads, order)}

        def scales(stored: str, initial: float) -> Tensor:
            learned = weights.tensor(f"{name}.{stored}", heads * dim)[own].float()
            return weights.keep((learned * initial / config.scale_unit).square())

        self._qkv_proj = load_separate_qkv(config, weights, name, order)
        self._gate_proj = weights.split_by_heads(gates, hidden, bias=False)
        self._gate_scales, query_scales = scales("s_gate", hidden**0.25), scales("sqk", dim**0.5)
        unit = QKNorm(query_scales.new_full((2, dim), dim**-0.5), _EPS / dim)
        self._spec = config.attention_spec(index, unit)._replace(query_scales=query_scales)
        self._kv_layer = config.cache_groups.places[index].layer
        self._norm, bias = _unit_norm_across(weights, heads * dim), config.out_bias
        self._o_proj = weights.split_by_input(f"{name}.o_proj", hidden, heads * dim, bias)

    def __call__(self, x: Tensor, attention: Attention) -> Tensor:
        attended = attention(self._qkv_proj(x), self._kv_layer, self._spec)
        attended *= (self._gate_proj(x) * self._gate_scales).sigmoid_()
        return self._o_proj(self._norm(attended))


def _load_mlp(config: DoryConfig, weights: WeightLoader, name: str) -> Linear:
    hidden, width = config.hidden_size, config.intermediate_size
    bias, down = config.mlp_bias, (f"{name}.down_proj", hidden, width)
    columns, own = weights.ranks.slice_inputs(weights.matrix(*down, bias))
    outputs = {f"{name}.{half}_proj": (width, own) for half in ("gate", "up")}
    first = weights.split_by_output(outputs, hidden, LinearKind.PLAIN, bias)
    learned = [weights.tensor(f"{name}.suv_{half}", width)[own] for half in ("gate", "up")]
    scales = weights.keep(torch.cat(learned).float() * hidden**0.5)
    norm = _unit_norm_across(weights, width)
    last = weights.branch_end(columns, Projection(*down, columns=own), bias)
    return lambda x: last(norm(activate(first(x) * scales, config.activation)))


class DoryLayer:
    def __init__(self, config: DoryConfig, weights: WeightLoader, index: int) -> None:
        name = f"model.layers.{index}"
        self.attend = DoryAttention(config, weights, index)
        self.mlp = _load_mlp(config, weights, f"{name}.mlp")
        self.shares = []  # for each branch, the norms that give the state's share and the output's
        for stored in _RATES.values():
            rate = weights.tensor(f"{name}.{stored}", config.hidden_size).float().abs()
            rate = rate * (config.initial_rate / config.scale_unit)
            self.shares.append((_unit_norm(weights, 1 - rate), _unit_norm(weights, rate)))


class Dory(Model):
    is_looped = True

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        assert isinstance(config, DoryConfig)
        hidden, vocab = config.hidden_size, config.vocab_size
        self.embed_tokens, head = weights.embedding_and_head(
            "model.embed_tokens", vocab, hidden, config.tie_embeddings
        )
        scales = weights.keep(
            weights.tensor("lm_head.logit_scale", vocab).float() / config.scale_unit
        )
        self.lm_head = lambda x: head(x).mul_(scales)
        layers = [DoryLayer(config, weights, index) for index in range(len(config.attention))]
        first, end = config.prelude_layers, config.prelude_layers + config.num_layers
        self._prelude, self._loop, self._coda = layers[:first], layers[first:end], layers[end:]
        self._norm = _unit_norm(weights, torch.ones(hidden))

    @staticmethod
    def state_width(config: ModelConfig) -> int:
        return 2 * config.hidden_size

    @staticmethod
    def weight_name(stored: str) -> str | None:
        def whole_layer(found: re.Match[str]) -> str:
            index, is_mlp = divmod(int(found[1]), 2)
            return f"layers.{index}.{_RATES.get(found[2], 'mlp' if is_mlp else 'self_attn')}"

        name = re.sub(r"^backbone\.", "model.", _HALF_LAYER.sub(whole_layer, stored))
        name = name.replace(".embeddings.", ".embed_tokens.").replace(".g_proj.", ".gate_proj.")
        return Model.weight_name(name)

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        require(raw, "recurrent_kv_cache_mode", "per_loop")  # `last_loop` depends on the chunks
        require(raw, "rope_scaling", None)
        raw, kinds = {**_DEFAULTS, **raw}, listed(raw, "layer_types")
        halves = 2 if kinds and "mlp" in kinds else 1

        def layers(name: str, default: int) -> int:
            if (count := size(raw, name, default, least=0)) % halves:
                raise invalid(name, count, "an even number, since layer_types counts half layers")
            return count // halves

        total = layers("num_hidden_layers", 8)
        first, last = layers("n_input_layers", 8), layers("n_output_layers", 8)
        looped = layers("n_recurrent_layers", (total - first - last) * halves)
        if not looped or first + looped + last != total:
            raise invalid("n_recurrent_layers", looped * halves, "the layers that the others leave")
        raw |= {"num_hidden_layers": total, "layer_types": kinds and kinds[::halves]}
        loops = size(raw, "n_recurrent_loops", 2)
        config = read_llama_fields(raw | {"rope_parameters": None}, loops)
        config = config.with_windows(raw, [(index + 1) % 4 > 0 for index in range(total)])
        roped = tuple(replace(x, rope=_read_rope(raw, config, x.window)) for x in config.attention)
        config = replace(config, prelude_layers=first, num_layers=looped, coda_layers=last)
        return DoryConfig(
            **vars(replace(config, attention=roped, qk_norm=True, scales_queries=True)),
            scale_unit=number(raw, "initializer_range", 0.0177),
            initial_rate=number(raw, "ngpt_alpha_init", 0.05),
        )

    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor:
        x = self.embed_tokens.lookup(tokens)
        return torch.cat(self._run(self._prelude, x, attention), dim=1)

    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        x, fed = state.chunk(2, dim=1)
        x, _ = self._run(self._loop, self._norm(x.contiguous()) + fed, attention)
        return torch.cat([x, fed], dim=1)

    def coda(self, state: Tensor, attention: Attention | None) -> Tensor:
        return self._run(self._coda, state[:, : self.config.hidden_size].contiguous(), attention)[1]

    def _run(
        self, layers: Sequence[DoryLayer], x: Tensor, attention: Attention | None
    ) -> tuple[Tensor, Tensor]:
        """Return the state after these layers, and its copy of unit length."""
        unit = self._norm(x)
        for layer in layers:
            assert attention is not None
            (kept, moved), (kept_by_mlp, moved_by_mlp) = layer.shares
            x = kept(x).float()
            unit = self._norm(x, Branch(layer.attend(unit, attention), moved))
            x = kept_by_mlp(x).float()
            unit = self._norm(x, Branch(layer.mlp(unit), moved_by_mlp))
        return x, unit


def _read_rope(raw: RawConfig, config: ModelConfig, window: int) -> Rope:
    ropes = section(raw, "rope_parameters") or _DEFAULT_ROPES
    kind = FULL if window == NO_WINDOW else SLIDING
    fields = {"rope_theta": raw.get("rope_theta"), **section(ropes, kind)}
    rope = read_rope(fields, config.head_dim, config.max_positions)
    if kind not in ropes or rope.short_context:
        raise invalid("rope_parameters", ropes, f"an object with {kind}, of any type but longrope")
    return rope
