"""Counts a model's parameters by building it without values, and guesses its costs from them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stage.api import PAGE_TOKENS, Costs
from stage.cache.layout import PageLayout
from stage.collectives import SINGLE_RANK, Collectives
from stage.kernels import base
from stage.kernels.quantization import LazyWeight, Weight
from stage.kernels.reference import ReferenceKernels
from stage.layers.weight_loader import WeightLoader
from stage.loading.tensors import RandomWeights
from stage.loading.weight_reader import ParameterBytes
from stage.models.base import Model
from stage.models.config import ModelConfig

_BYTE_S, _MULTIPLY_S = 1 / 40e9, 2 / 400e9  # on one fast CPU core


class Parameters(NamedTuple):
    """The numbers of parameters that one rank holds, but for small ones such as norms."""

    layers: int
    active: int  # those of the layers that one token uses
    head: int
    table: int  # of the embedding, or 0 if that is the head

    def size(self, each: ParameterBytes) -> int:
        return round(self.layers * each.layers + self.head * each.head + self.table * each.table)


def count_parameters(
    family: type[Model], config: ModelConfig, collectives: Collectives = SINGLE_RANK
) -> Parameters:
    kernels = _CountingKernels(torch.float32)
    with _WithoutValues():
        family(config, _MetaLoader(RandomWeights(torch.float32), kernels, collectives=collectives))
    head = kernels.counts["embedding"]
    table = 0 if config.tie_embeddings else head
    layers = kernels.counts["matmuls"] - table  # since a head of its own is a matmul too
    return Parameters(layers, layers - kernels.counts["unchosen"], head, table)


def guess_costs(
    config: ModelConfig, own: Parameters, each: ParameterBytes, page: PageLayout, heads: int
) -> Costs:
    """Estimate a rank's costs, for use until batches have been timed."""
    outside = config.prelude_layers + config.coda_layers + config.has_draft_layer
    in_loop = own.active * config.num_layers / (config.num_layers + outside)
    attending = len(config.attention) - outside
    kv_bytes = page.page_bytes / page.kv_layers / PAGE_TOKENS
    return Costs(
        coda=((own.active - in_loop) * each.layers + own.head * each.head) * _BYTE_S,
        loop=in_loop * each.layers * _BYTE_S,
        row=in_loop * _MULTIPLY_S,
        kv_read=attending * kv_bytes * _BYTE_S,
        attention=attending * heads * 2 * page.head_dim * _MULTIPLY_S,
    )


class _MetaLoader(WeightLoader):
    def tensor(self, name: str, *shape: int) -> Tensor:
        """Return a matrix on the meta device, or zeros for a vector, a bias or a convolution."""
        is_small = math.prod(shape) == max(shape) or name.endswith(("bias", "conv1d.weight"))
        return torch.zeros(shape) if is_small else torch.empty(shape, device="meta")


class _WithoutValues(TorchFunctionMode):
    """This mode joins, selects and copies rows on the meta device.

    For each of those torch would first import its compiler, which adds seconds to a start.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cat and any(part.is_meta for part in args[0]):
            return torch.empty(sum(map(len, args[0])), args[0][0].shape[1], device="meta")
        if func is Tensor.__getitem__ and args[0].is_meta and isinstance(args[1], Tensor):
            return torch.empty(len(args[1]), args[0].shape[1], device="meta")
        return args[0] if func is Tensor.clone else func(*args, **kwargs or {})


@dataclass(frozen=True)
class _CountingKernels(ReferenceKernels):
    counts: Counter[str] = field(default_factory=Counter)

    def linear(self, weight: Weight, bias: Tensor | None, kind: base.LinearKind) -> base.Linear:
        self.counts["matmuls"] += _elements([weight])
        return super().linear(weight, bias, kind)

    def experts(
        self,
        weights: Iterable[tuple[Weight, Weight]],
        count: int,
        routing: base.Routing,
        activation: base.LinearKind,
        biases: tuple[Tensor, Tensor] | None = None,
        deltas: object = None,
    ) -> base.Experts:
        """Build only the first expert, since a large model has many thousands."""
        size = _elements(next(iter(weights)))
        self.counts.update(matmuls=count * size, unchosen=(count - routing.top_k) * size)
        return super().experts([], 0, routing, activation)

    def embedding(self, weight: Weight | LazyWeight) -> base.Embedding:
        self.counts["embedding"] += _elements([weight[:]])
        return super().embedding(weight)


def _elements(weights: Sequence[Weight]) -> int:
    return sum(weight.shape[0] * weight.shape[1] for weight in weights)
