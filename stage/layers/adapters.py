"""Makes layers add the delta of each row's adapter. Families know nothing of it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stage.kernels.adapters import AddDeltas, PairDeltas, padded
from stage.kernels.base import Kernels, Linear, LinearKind


class Projection(NamedTuple):
    """A stored matrix, and what one of this rank's matmuls has of it."""

    name: str
    outputs: int
    inputs: int
    rows: Tensor | None = None  # None for all, in their order
    columns: Tensor | None = None
    is_transposed: bool = False  # the matmul multiplies by the transpose

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and the inputs of the matmul."""
        outputs = self.outputs if self.rows is None else len(self.rows)
        inputs = self.inputs if self.columns is None else len(self.columns)
        return (inputs, outputs) if self.is_transposed else (outputs, inputs)

    @property
    def row_elements(self) -> int:
        """What each rank of its delta takes in a slot."""
        return sum(map(padded, self.shape))

    def share(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return the matmul's A and B, from those of the whole matrix."""
        a = a if self.columns is None else a[:, self.columns]
        b = b if self.rows is None else b[self.rows]
        return (b.T, a.T) if self.is_transposed else (a, b)


class AdaptedLayers:
    """This lists the projections while a model is built. The runner then sets the rest."""

    add_deltas: AddDeltas
    entries: Tensor  # for each row of the current pass, as `AddDeltas` takes them

    def __init__(self, kernels: Kernels, skipped: tuple[str, ...], has_experts: bool) -> None:
        """Layers whose names begin as in `skipped` stay as they are."""
        self.projections: list[Projection] = []
        self.first_outputs: list[int] = []  # of each, within its matmul
        self._kernels, self._skipped, self._has_experts = kernels, skipped, has_experts

    def takes(self, name: str) -> bool:
        return not name.startswith(self._skipped)

    def register(self, parts: Iterable[Projection]) -> None:
        """List projections whose outputs one matmul gives side by side."""
        column = 0
        for part in parts:
            self.projections.append(part)
            self.first_outputs.append(column)
            column += part.shape[0]

    def wrap(self, linear: Linear, parts: Sequence[Projection], kind: LinearKind) -> Linear:
        """Add deltas to a matmul, and only then apply the activation of this kind."""
        first, count, activate = len(self.projections), len(parts), self._kernels.activate
        self.register(parts)

        def adapted(x: Tensor) -> Tensor:
            self.add_deltas(out := linear(x), x, self.entries, first, count)
            return activate(out, kind) if kind.has_activation else out

        return adapted

    def wrap_heads(self, linear: Linear, heads: Sequence[Projection]) -> Linear:
        """Add deltas to a layer that has a weight for each head."""
        first, numbers = len(self.projections), torch.arange(len(heads), dtype=torch.int32)
        numbers = numbers.to(self._kernels.device)
        for head in heads:
            self.register([head])

        def adapted(x: Tensor) -> Tensor:
            out, entries = linear(x).contiguous(), self.entries[: len(x), None] + numbers
            pairs = out.flatten(0, 1), x.flatten(0, 1).contiguous(), entries.flatten()
            self.add_deltas(*pairs, first, 1)
            return out

        return adapted

    def for_experts(self, name: str, halves: int) -> tuple[PairDeltas, PairDeltas] | None:
        """Return the deltas of both matmuls of the experts that are registered next, in order."""
        if not (self._has_experts and self.takes(name)):
            return None
        first, add = len(self.projections), partial(self._add_to_pairs, halves + 1)
        return partial(add, first, halves), partial(add, first + halves, 1)

    def register_expert(self, name: str, firsts: Iterable[Projection], last: Projection) -> None:
        if self._has_experts and self.takes(name):
            self.register(firsts)
            self.register([last])

    def _add_to_pairs(
        self,
        stride: int,
        first: int,
        count: int,
        out: Tensor,
        x: Tensor,
        rows: Tensor,
        experts: Tensor,
    ) -> None:
        entries = self.entries.index_select(0, rows).add(experts, alpha=stride)
        self.add_deltas(out, x, entries, first, count)
