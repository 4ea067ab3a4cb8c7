"""The feed-forward branch of a layer: one gated MLP, or a mixture of them."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stage.kernels.base import Experts, Kernels, Linear, LinearKind, Routing
from stage.kernels.quantization import Weight, select_rows
from stage.layers.fusion import build_linear, fused, in_one_form
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, unsupported
from stage.loading.weight_reader import release_freed_memory

log = logging.getLogger(__name__)

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], LinearKind.SILU_GATED),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], LinearKind.GELU_GATED),
}
PROJECTIONS = "gate_proj", "up_proj", "down_proj"

_Expert = tuple[list[Weight], Weight]  # gate and up, fused if they can be, and then down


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
    width: int,
    hidden: int,
    activation: LinearKind,
    projections: tuple[str, ...],
    bias: bool = False,
) -> Linear:
    """Build an MLP, split by its width. With two projections, the first holds both gate and up."""
    *gate_up, down = (f"{name}.{each}" for each in projections)
    columns, own = weights.ranks.slice_inputs(weights.matrix(down, hidden, width, bias))
    outputs = (width, own) if len(gate_up) == 2 else (2 * width, _in_both_halves(own, width))
    first = weights.split_by_output(dict.fromkeys(gate_up, outputs), hidden, activation, bias)
    last = weights.ranks.branch_end(
        columns, weights.tensor(f"{down}.bias", hidden) if bias else None
    )
    return lambda x: last(first(x))


def _in_both_halves(rows: Tensor, half: int) -> Tensor:
    return torch.cat([rows, rows + half])


def load_experts(
    weights: WeightLoader,
    name: str,
    config: ExpertsConfig,
    hidden: int,
    activation: LinearKind,
    projections: tuple[str, str, str] = PROJECTIONS,
) -> Linear:
    """Build a mixture of experts, stored one by one or stacked. Each is split like an MLP."""
    count, width, (gate, up, down) = config.count, config.width, projections
    kernels, ranks = weights.kernels, weights.ranks

    def one_by_one() -> Iterator[_Expert]:
        for expert in (f"{name}.experts.{index}" for index in range(count)):
            columns, own = ranks.slice_inputs(weights.matrix(f"{expert}.{down}", hidden, width))
            parts = (weights.matrix(f"{expert}.{n}", width, hidden, rows=own) for n in (gate, up))
            yield fused(list(parts)), columns

    def stacked() -> Iterator[_Expert]:
        gate_ups = weights.stack(f"{name}.experts.gate_up_proj", count, 2 * width, hidden)
        downs = weights.stack(f"{name}.experts.down_proj", count, hidden, width)
        for gate_up, (columns, own) in zip(gate_ups, map(ranks.slice_inputs, downs), strict=True):
            yield [select_rows(gate_up, _in_both_halves(own, width))], columns

    router = kernels.linear(
        weights.stored_matrix(f"{name}.gate", count, hidden), None, LinearKind.PLAIN
    )
    stored = stacked() if weights.has(f"{name}.experts.gate_up_proj") else one_by_one()
    if weights.is_stored_quantized:  # so one expert's form does not tell that of the next
        experts = _build_from_any_forms(kernels, name, list(stored), config.routing, activation)
    else:
        pairs = ((gate_up, down) for (gate_up,), down in stored)
        experts = kernels.experts(pairs, count, config.routing, activation)
    return ranks.summed(lambda x: experts(x, router(x)))


def _build_from_any_forms(
    kernels: Kernels, name: str, stored: list[_Expert], routing: Routing, activation: LinearKind
) -> Experts:
    gate_ups = in_one_form([part for parts, _ in stored for part in parts])
    downs = in_one_form([down for _, down in stored])
    if not (gate_ups and downs and len(gate_ups) == len(downs)):
        log.warning(
            "the experts of %s are quantised in different ways, which makes them slow", name
        )
        return _build_unfused(kernels, stored, routing, activation)
    count = len(stored)
    stored.clear()

    def handed_over() -> Iterator[tuple[Weight, Weight]]:
        """Let go of each expert once the kernels have it, so that the layer is held only once."""
        while downs:
            yield gate_ups.pop(0), downs.pop(0)
            release_freed_memory()

    return kernels.experts(handed_over(), count, routing, activation)


def _build_unfused(
    kernels: Kernels, stored: Iterable[_Expert], routing: Routing, activation: LinearKind
) -> Experts:
    """Run every expert on every row, since a graph cannot read on the host which were chosen."""
    mlps = [
        (
            build_linear(kernels, parts, None, activation),
            kernels.linear(down, None, LinearKind.PLAIN),
        )
        for parts, down in stored
    ]

    def experts(x: Tensor, logits: Tensor) -> Tensor:
        ranks = logits.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        is_chosen = ranks < routing.top_k
        shares = logits.float().softmax(dim=1) * is_chosen
        shares = shares / shares.sum(dim=1, keepdim=True) if routing.is_normalised else shares
        outputs = torch.stack([down(up(x)) for up, down in mlps], dim=1) * shares[..., None]
        return outputs.where(is_chosen[..., None], 0).sum(dim=1).to(x.dtype)

    return experts
