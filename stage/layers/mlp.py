"""The MLP that is the feed-forward branch of most layers."""

import torch
from torch import Tensor

from stage.kernels.base import Linear, LinearKind
from stage.kernels.quantization import Weight
from stage.layers.adapters import Projection
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, unsupported

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], LinearKind.SILU_GATED),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], LinearKind.GELU_GATED),
}
PROJECTIONS = "gate_proj", "up_proj", "down_proj"


def read_activation(raw: RawConfig, name: str = "hidden_act") -> LinearKind:
    if str(value := raw.get(name) or "silu") not in _ACTIVATIONS:
        raise unsupported(name, value)
    return _ACTIVATIONS[value]


def load_mlp(
    weights: WeightLoader,
    name: str,
    width: int,
    hidden: int,
    activation: LinearKind,
    projections: tuple[str, ...],
    bias: bool = False,
) -> Linear:
    """Build an MLP, split by its width. One projection may hold both its gate and its up."""
    first, columns, down = load_halves(weights, name, width, hidden, activation, projections, bias)
    last = weights.branch_end(columns, down, bias)
    return lambda x: last(first(x))


def load_halves(
    weights: WeightLoader,
    name: str,
    width: int,
    hidden: int,
    activation: LinearKind,
    projections: tuple[str, ...],
    bias: bool,
) -> tuple[Linear, Weight, Projection]:
    """Return this rank's share of an MLP's first matmul, and its columns of the second's weight."""
    *gate_up, down = (f"{name}.{each}" for each in projections)
    columns, own = weights.ranks.slice_inputs(weights.matrix(down, hidden, width, bias))
    is_fused = activation.is_gated and len(gate_up) == 1
    outputs = (2 * width, in_both_halves(own, width)) if is_fused else (width, own)
    first = weights.split_by_output(dict.fromkeys(gate_up, outputs), hidden, activation, bias)
    return first, columns, Projection(down, hidden, width, columns=own)


def in_both_halves(rows: Tensor, half: int) -> Tensor:
    return torch.cat([rows, rows + half])
