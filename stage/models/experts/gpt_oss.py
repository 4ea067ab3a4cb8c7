"""gpt-oss: attention with sinks and short windows, and experts with biases and a clamp."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from stage.api import SetupError
from stage.kernels.base import GATE_CURVES, Linear, LinearKind, Routing
from stage.layers.adapters import Projection
from stage.layers.experts import Expert, ExpertsConfig, Mixture, build_experts
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, require, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama, LlamaLayer

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "rope_theta": 150000}
_DEFAULTS |= {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "attention_bias": True,
}
_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False}
_DEFAULT_ROPE |= {"original_max_position_embeddings": 4096}


class GptOssLayer(LlamaLayer):
    def load_attention(self, config: ModelConfig, weights: WeightLoader, name: str) -> None:
        super().load_attention(config, weights, name)
        own = weights.ranks.head_rows([config.num_heads], head_dim=1)
        self.spec = self.spec._replace(sinks=weights.vector(f"{name}.sinks", config.num_heads, own))

    def load_feed_forward(self, config: ModelConfig, weights: WeightLoader, layer: str) -> Linear:
        """The experts are stacked, and the rows of gate and up alternate."""
        assert config.experts is not None
        count, width, hidden = config.experts.count, config.experts.width, config.hidden_size
        name, ranks = f"{layer}.mlp.experts", weights.ranks
        own = 2 * torch.tensor(ranks.partition.of(width))
        rows = torch.cat([own, own + 1])
        gate_ups = weights.stack(
            f"{name}.gate_up_proj", count, 2 * width, hidden, is_transposed=True
        )
        downs = weights.stack(f"{name}.down_proj", count, hidden, width, is_transposed=True)

        def stored() -> Iterator[Expert]:
            pairs = zip(gate_ups, map(ranks.slice_inputs, downs), strict=True)
            for index, (gate_up, (down, inputs)) in enumerate(pairs):
                if not torch.equal(2 * inputs, own):  # so the biases would be those of other rows
                    raise SetupError(f"{name} has reordered inputs; serve it with one rank")
                if weights.adapted:
                    first = Projection(f"{name}.{index}.gate_up_proj", 2 * width, hidden, rows)
                    last = Projection(f"{name}.{index}.down_proj", hidden, width, columns=inputs)
                    weights.adapted.register_expert(name, [first], last)
                yield [gate_up[rows]], down

        biases = (
            weights.tensor(f"{name}.gate_up_proj_bias", count, 2 * width)[:, rows],
            ranks.added_once(weights.tensor(f"{name}.down_proj_bias", count, hidden)),
        )
        deltas = weights.adapted.for_experts(name, halves=1) if weights.adapted else None
        mixture = Mixture(count, config.experts.routing, config.activation, biases, deltas)
        experts = build_experts(weights, f"{layer}.mlp", stored(), mixture)
        router = weights.gate(f"{layer}.mlp.router", count, hidden, bias=True)
        return ranks.summed(lambda x: experts(x, router(x)))


class GptOss(Llama):
    layer_type = GptOssLayer

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        slope, _, limit = GATE_CURVES[LinearKind.CLAMPED_GATED]
        require(raw, "swiglu_alpha", slope)
        require(raw, "swiglu_limit", limit)
        raw = {**_DEFAULTS, **raw, "rope_parameters": raw.get("rope_parameters") or _DEFAULT_ROPE}
        config = read_llama_fields(raw)
        config = config.with_windows(raw, [i % 2 == 0 for i in range(config.num_layers)])
        experts = ExpertsConfig(
            count=size(raw, "num_experts", size(raw, "num_local_experts", 128)),
            width=config.intermediate_size,
            routing=Routing(size(raw, "num_experts_per_tok", 4), is_normalised=True),
            layers=tuple(range(config.num_layers)),
        )
        return replace(config, experts=experts, activation=LinearKind.CLAMPED_GATED, has_sinks=True)
