"""A mixture of experts: many MLPs, of which a router chooses a few for each token."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stage.kernels.adapters import PairDeltas
from stage.kernels.base import Experts, Kernels, Linear, LinearKind, Routing
from stage.kernels.quantization import Weight, select_rows
from stage.kernels.reference import route, run_expert
from stage.layers.adapters import Projection
from stage.layers.fusion import build_linear, fused, in_one_form
from stage.layers.mlp import PROJECTIONS, in_both_halves, load_halves
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import invalid
from stage.loading.weight_reader import release_freed_memory

log = logging.getLogger(__name__)

Expert = tuple[list[Weight], Weight]  # gate and up, fused if they can be, and then down


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    width: int  # the intermediate size of each
    routing: Routing
    layers: tuple[int, ...]  # those that have experts; the others have one MLP
    shared_width: int = 0  # of an MLP that every token takes besides
    bias_name: str | None = None  # of the routing's bias, within the mixture
    is_shared_gated: bool = False  # by the sigmoid of one logit for each token
    latent_width: int = 0  # of the experts' inputs and outputs, if that is not the hidden size

    def __post_init__(self) -> None:
        top_k, groups, top_groups = self.routing.top_k, self.routing.groups, self.routing.top_groups
        if groups > 1 and (self.count % groups or self.count < 2 * groups):
            raise invalid("n_group", groups, "a number of equal groups of at least two experts")
        if top_groups > groups:
            raise invalid("topk_group", top_groups, "at most n_group")
        if top_k > self.count // groups * top_groups:
            raise invalid(
                "num_experts_per_tok", top_k, "at most the number of experts to choose from"
            )


class Mixture(NamedTuple):
    """All that the kernels need to know of a mixture, apart from its weights."""

    num_experts: int
    routing: Routing
    activation: LinearKind
    biases: tuple[Tensor, Tensor] | None = None
    deltas: tuple[PairDeltas, PairDeltas] | None = None


def load_experts(
    weights: WeightLoader,
    name: str,
    config: ExpertsConfig,
    hidden: int,
    activation: LinearKind,
    projections: tuple[str, ...] = PROJECTIONS,
) -> Linear:
    """Build a mixture of experts, stored one by one or stacked. Each is split like an MLP."""
    count, routing = config.count, config.routing
    # Models that choose by a sigmoid were trained with float32 logits.
    router = weights.gate(f"{name}.gate", count, hidden, is_float32=routing.is_sigmoid)
    if config.bias_name:
        routing = routing._replace(bias=weights.vector(f"{name}.{config.bias_name}", count))
    stored = _read_experts(weights, name, config, config.latent_width or hidden, projections)
    deltas = weights.adapted.for_experts(name, len(projections) - 1) if weights.adapted else None
    experts = build_experts(
        weights, name, stored, Mixture(count, routing, activation, None, deltas)
    )
    if latent := config.latent_width:
        narrowed = weights.replicated(f"{name}.fc1_latent_proj", latent, hidden)
        widened = weights.replicated(f"{name}.fc2_latent_proj", hidden, latent)

    def routed(x: Tensor) -> Tensor:
        return widened(experts(narrowed(x), router(x))) if latent else experts(x, router(x))

    if not config.shared_width:
        return weights.ranks.summed(routed)
    shared = _load_shared(weights, name, config, hidden, activation, projections)
    return weights.ranks.summed(lambda x: routed(x).add_(shared(x)))


def _read_experts(
    weights: WeightLoader, name: str, config: ExpertsConfig, hidden: int, names: tuple[str, ...]
) -> Iterator[Expert]:
    """Yield this rank's share of each expert. `names` end with that of the second matmul."""
    count, width, (*halves, down), ranks = config.count, config.width, names, weights.ranks
    stacked = f"{name}.experts.{'gate_up_proj' if len(halves) == 2 else halves[0]}"

    def register(index: int, own: Tensor) -> None:
        if weights.adapted:
            expert = f"{name}.experts.{index}"
            firsts = (Projection(f"{expert}.{half}", width, hidden, own) for half in halves)
            last = Projection(f"{expert}.{down}", hidden, width, columns=own)
            weights.adapted.register_expert(name, firsts, last)

    if weights.has(stacked):
        stacks = {
            stacked: (len(halves) * width, hidden),
            f"{name}.experts.down_proj": (hidden, width),
        }
        # Qwen3-VL stores both transposed, which only one that is not square can show.
        is_transposed = any(
            weights.shape(each) == (count, inputs, outputs) and inputs != outputs
            for each, (outputs, inputs) in stacks.items()
        )
        firsts, downs = (weights.stack(n, count, *its, is_transposed) for n, its in stacks.items())
        pairs = zip(firsts, map(ranks.slice_inputs, downs), strict=True)
        for index, (first, (columns, own)) in enumerate(pairs):
            register(index, own)
            rows = in_both_halves(own, width) if len(halves) == 2 else own
            yield [select_rows(first, rows)], columns
        return
    for index in range(count):
        expert = f"{name}.experts.{index}"
        columns, own = ranks.slice_inputs(weights.matrix(f"{expert}.{down}", hidden, width))
        register(index, own)
        parts = [weights.matrix(f"{expert}.{half}", width, hidden, rows=own) for half in halves]
        yield fused(parts), columns


def _load_shared(
    weights: WeightLoader,
    name: str,
    config: ExpertsConfig,
    hidden: int,
    activation: LinearKind,
    projections: tuple[str, ...],
) -> Linear:
    """Build this rank's share of the MLP that every token takes."""
    kernels, width = weights.kernels, config.shared_width
    own = f"{name}.shared_expert" if config.is_shared_gated else f"{name}.shared_experts"
    first, columns, down = load_halves(weights, own, width, hidden, activation, projections, False)
    last = weights.linear([columns], [down])
    if not config.is_shared_gated:
        return lambda x: last(first(x))
    gate = weights.gate(f"{own}_gate", 1, hidden)
    return lambda x: last(kernels.sigmoid_gate(first(x), gate(x)))


def build_experts(
    weights: WeightLoader, name: str, stored: Iterable[Expert], mixture: Mixture
) -> Experts:
    """Build this rank's share of the experts, whose outputs have yet to be summed over ranks."""
    kernels = weights.kernels
    if not weights.is_stored_quantized:  # so the first expert's form tells that of all
        return kernels.experts(((gate_up, down) for (gate_up,), down in stored), *mixture)
    stored = list(stored)
    gate_ups = in_one_form([part for parts, _ in stored for part in parts])
    downs = in_one_form([down for _, down in stored])
    if not (gate_ups and downs and len(gate_ups) == len(downs)):
        log.warning(
            "the experts of %s are quantised in different ways, which makes them slow", name
        )
        return _build_unfused(kernels, stored, mixture)
    stored.clear()

    def handed_over() -> Iterator[tuple[Weight, Weight]]:
        """Let go of each expert once the kernels have it, so that the layer is held only once."""
        while downs:
            yield gate_ups.pop(0), downs.pop(0)
            release_freed_memory()

    return kernels.experts(handed_over(), *mixture)


def _build_unfused(kernels: Kernels, stored: list[Expert], mixture: Mixture) -> Experts:
    """Run every expert on every row, since a graph cannot read on the host which were chosen."""
    count, routing, activation, biases, deltas = mixture
    own_biases = zip(*biases, strict=True) if biases else [(None, None)] * count
    mlps = [
        (
            build_linear(kernels, parts, first, LinearKind.PLAIN),
            kernels.linear(down, last, LinearKind.PLAIN),
        )
        for (parts, down), (first, last) in zip(stored, own_biases, strict=True)
    ]

    def experts(x: Tensor, logits: Tensor) -> Tensor:
        chosen, shares = route(logits, routing)
        rows = torch.arange(len(x), device=x.device)
        each = (
            run_expert(kernels, mlp, activation, deltas, x, rows, n) for n, mlp in enumerate(mlps)
        )
        outputs = torch.stack(list(each), dim=1)
        outputs = outputs.take_along_dim(chosen[..., None], dim=1)
        return (outputs * shares[..., None]).sum(dim=1).to(x.dtype)

    return experts
