"""The feed-forward branch of a layer: one gated MLP, or a mixture of them."""

from collections.abc import Iterator
from dataclasses import dataclass

from stage.kernels.base import Linear, LinearKind, Routing
from stage.kernels.quantization import Weight
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, unsupported

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], LinearKind.SILU_GATED),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], LinearKind.GELU_GATED),
}
PROJECTIONS = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    width: int  # the intermediate size of each
    routing: Routing
    layers: tuple[int, ...]  # those that have experts; the others have one MLP


def read_activation(raw: RawConfig, name: str = "hidden_act") -> LinearKind:
    if str(value := raw.get(name) or "silu") not in _ACTIVATIONS:
        raise unsupported(name, value)
    return _ACTIVATIONS[value]


def load_mlp(
    weights: WeightLoader,
    name: str,
    gate_up: dict[str, int],
    hidden: int,
    activation: LinearKind,
    bias: bool,
) -> Linear:
    """Build an MLP whose gate and up projections are stored as the layers `gate_up`."""
    outputs, width = (
        {f"{name}.{n}": rows for n, rows in gate_up.items()},
        sum(gate_up.values()) // 2,
    )
    up = weights.linear(outputs, hidden, activation, bias=bias)
    down = weights.linear({f"{name}.down_proj": hidden}, width, LinearKind.BRANCH, bias=bias)
    return lambda x: down(up(x))


def load_experts(
    weights: WeightLoader,
    name: str,
    config: ExpertsConfig,
    hidden: int,
    activation: LinearKind,
    projections: tuple[str, str, str] = PROJECTIONS,
) -> Linear:
    """Build a mixture of experts, which may be stored one by one or stacked."""
    count, width, (gate, up, down) = config.count, config.width, projections

    def one_by_one() -> Iterator[tuple[Weight, Weight]]:
        for expert in (f"{name}.experts.{index}" for index in range(count)):
            gate_up, _ = weights.fused({f"{expert}.{gate}": width, f"{expert}.{up}": width}, hidden)
            yield gate_up, weights.matrix(f"{expert}.{down}", hidden, width)

    def stacked() -> Iterator[tuple[Weight, Weight]]:
        gate_ups = weights.tensor(f"{name}.experts.gate_up_proj", count, 2 * width, hidden)
        downs = weights.tensor(f"{name}.experts.down_proj", count, hidden, width)
        return zip(map(weights.rounded, gate_ups), map(weights.rounded, downs), strict=True)

    router = weights.kernels.linear(
        weights.tensor(f"{name}.gate.weight", count, hidden), None, LinearKind.PLAIN
    )
    pairs = stacked() if weights.has(f"{name}.experts.gate_up_proj") else one_by_one()
    experts = weights.kernels.experts(pairs, count, config.routing, activation)
    return lambda x: experts(x, router(x))
