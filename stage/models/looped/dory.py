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
from stage.layers.attention import FULL, SLIDING
from stage.layers.rope import read_rope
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


class DoryLayer:
    def __init__(self, config: DoryConfig, weights: WeightLoader, index: int) -> None:
        name, hidden = f"model.layers.{index}", config.hidden_size
        self._config, self._kv_layer = config, config.cache_groups.places[index].layer
        self._load_attention(weights, f"{name}.self_attn", index)
        self._load_mlp(weights, f"{name}.mlp")
        # For each branch, the norms that give the state's share and the output's.
        self._shares = []
        for stored in _RATES.values():
            rate = weights.tensor(f"{name}.{stored}", hidden).float().abs()
            rate = rate * (config.initial_rate / config.scale_unit)
            self._shares.append((_unit_norm(weights, 1 - rate), _unit_norm(weights, rate)))

    def _load_attention(self, weights: WeightLoader, name: str, index: int) -> None:
        config, order = self._config, torch.arange(self._config.head_dim)
        hidden, heads, dim = config.hidden_size, config.num_heads, config.head_dim
        self._qkv_proj = load_separate_qkv(config, weights, name, order)
        self._gate_proj = weights.split_by_heads(
            {f"{name}.gate_proj": (heads, order)}, hidden, False
        )
        own = weights.ranks.own_heads(heads, order)
        query_scales, self._gate_scales = (
            (
                weights.vector(f"{name}.{stored}", heads * dim)[own] * factor / config.scale_unit
            ).square()
            for stored, factor in [("sqk", dim**0.5), ("s_gate", hidden**0.25)]
        )
        unit = QKNorm(query_scales.new_full((2, dim), dim**-0.5), _EPS / dim)
        self._spec = config.attention_spec(index, unit)._replace(query_scales=query_scales)
        self._attention_norm = _unit_norm_across(weights, heads * dim)
        self._o_proj = weights.split_by_input(
            f"{name}.o_proj", hidden, heads * dim, config.out_bias
        )

    def _load_mlp(self, weights: WeightLoader, name: str) -> None:
        config, ranks = self._config, weights.ranks
        hidden, width, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        columns, own = ranks.slice_inputs(weights.matrix(f"{name}.down_proj", hidden, width, bias))
        outputs = {f"{name}.{half}_proj": (width, own) for half in ("gate", "up")}
        self._gate_up_proj = weights.split_by_output(outputs, hidden, LinearKind.PLAIN, bias)
        scales = [weights.vector(f"{name}.suv_{half}", width)[own] for half in ("gate", "up")]
        self._mlp_scales, self._mlp_norm = (
            torch.cat(scales) * hidden**0.5,
            _unit_norm_across(weights, width),
        )
        last_bias = weights.tensor(f"{name}.down_proj.bias", hidden) if bias else None
        self._down_proj = ranks.branch_end(columns, last_bias)

    def __call__(
        self, x: Tensor, unit: Tensor, attention: Attention, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Take a state and its copy of unit length, and return both as they are after the layer."""
        (kept, moved), (kept_by_mlp, moved_by_mlp) = self._shares
        attended = attention(self._qkv_proj(unit), self._kv_layer, self._spec)
        attended *= (self._gate_proj(unit) * self._gate_scales).sigmoid_()
        output = self._o_proj(self._attention_norm(attended))
        unit = norm(x := kept(x).float(), Branch(output, moved))
        inner = activate(self._gate_up_proj(unit) * self._mlp_scales, self._config.activation)
        output = self._down_proj(self._mlp_norm(inner))
        unit = norm(x := kept_by_mlp(x).float(), Branch(output, moved_by_mlp))
        return x, unit


class Dory(Model):
    is_looped = True

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        assert isinstance(config, DoryConfig)
        hidden, vocab = config.hidden_size, config.vocab_size
        self.embed_tokens, head = weights.embedding_and_head(
            "model.embed_tokens", vocab, hidden, config.tie_embeddings
        )
        scales = weights.vector("lm_head.logit_scale", vocab) / config.scale_unit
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
        total, first, last = (
            size(raw, name, 8, least=0) // halves
            for name in ("num_hidden_layers", "n_input_layers", "n_output_layers")
        )
        looped = size(raw, "n_recurrent_layers", (total - first - last) * halves) // halves
        if not looped or first + looped + last != total:
            raise invalid("n_recurrent_layers", looped * halves, "the layers that the others leave")
        raw |= {"num_hidden_layers": total, "layer_types": kinds and kinds[::halves]}
        config = read_llama_fields(
            raw | {"rope_parameters": None}, size(raw, "n_recurrent_loops", 2)
        )
        config = config.with_windows(raw, [(index + 1) % 4 > 0 for index in range(total)])
        ropes, attention = section(raw, "rope_parameters") or _DEFAULT_ROPES, []
        for each in config.attention:
            fields = section(ropes, kind := FULL if each.window == NO_WINDOW else SLIDING)
            if not fields:
                raise invalid("rope_parameters", ropes, f"an object that has {kind}")
            if "longrope" in (fields.get("rope_type"), fields.get("type")):
                raise invalid("rope_parameters", ropes, "another type than longrope")
            fields = {"rope_theta": raw.get("rope_theta"), **fields}
            attention.append(
                replace(each, rope=read_rope(fields, config.head_dim, config.max_positions))
            )
        parts = {"prelude_layers": first, "num_layers": looped, "coda_layers": last}
        return DoryConfig(
            **vars(replace(config, attention=tuple(attention), qk_norm=True, scales_queries=True))
            | parts,
            scale_unit=number(raw, "initializer_range", 0.0177),
            initial_rate=number(raw, "ngpt_alpha_init", 0.05),
        )

    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor:
        return torch.cat(
            self._run(self._prelude, self.embed_tokens.lookup(tokens), attention), dim=1
        )

    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        x, fed = state.chunk(2, dim=1)
        x, _ = self._run(self._loop, self._norm(x.contiguous()) + fed, attention)
        return torch.cat([x, fed], dim=1)

    def coda(self, state: Tensor, attention: Attention | None) -> Tensor:
        return self._run(self._coda, state[:, : self.config.hidden_size].contiguous(), attention)[1]

    def _run(
        self, layers: Sequence[DoryLayer], x: Tensor, attention: Attention | None
    ) -> tuple[Tensor, Tensor]:
        unit = self._norm(x)
        for layer in layers:
            assert attention is not None
            x, unit = layer(x, unit, attention, self._norm)
        return x, unit
