"""How LoRA adapters lie in a device's memory, and the operation that adds their deltas.

A *projection* is one matrix that an adapter may change. For each rank of its delta it has a row: a
row of A and then a column of B, each scaled to fill int16. That is more exact than bfloat16, and
half the bytes of float32, which bound a step in which each stream has its own adapter.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

NO_ADAPTER = -(2**30)  # an entry that stays negative when the place of an expert is added
LARGEST_VALUE = 32767
ALIGNMENT = 16  # elements, to which both halves of a row are padded


class AdapterTables(NamedTuple):
    """`places` and `scales` have a row for each projection of each slot."""

    elements: Tensor  # int16; Triton would take the name `values` for that of its own tuple
    places: Tensor  # int64 [rows, 4]: start in `elements`, rank, first output, number of outputs
    scales: Tensor  # float32 [rows, the highest rank], for values that are divided by the largest


class AddDeltas(Protocol):
    def __call__(self, out: Tensor, x: Tensor, entries: Tensor, first: int, count: int, /) -> None:
        """Add the deltas of `count` projections, whose outputs lie side by side in `out`.

        The tables' rows for row i of `x` begin at `entries[i] + first`, unless that entry is
        negative. `entries` is int32, and may be longer than `x`.
        """


class PairDeltas(Protocol):
    def __call__(self, out: Tensor, x: Tensor, rows: Tensor, experts: Tensor, /) -> None:
        """Add deltas to a matmul of experts, given the batch's row and the expert of each pair."""


def padded(elements: int) -> int:
    return elements + -elements % ALIGNMENT


def pack(a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the rows and the scales of the delta `scale * b @ a`."""
    halves, scales = [], torch.full([len(a)], scale)
    for half in (a.float(), b.float().T):
        peaks = half.abs().amax(dim=1)
        values = (half / peaks[:, None]).nan_to_num_(0).mul_(LARGEST_VALUE).round_()
        halves.append(functional.pad(values.short(), (0, -half.shape[1] % ALIGNMENT)))
        scales *= peaks
    return torch.cat(halves, dim=1), scales


def add_deltas(
    tables: AdapterTables, out: Tensor, x: Tensor, entries: Tensor, first: int, count: int
) -> None:
    """This is the reference of `AddDeltas`."""
    entries, inputs = entries[: len(x)], x.shape[1]
    for entry in entries[entries >= 0].unique().tolist():
        rows = entries == entry
        for at in range(entry + first, entry + first + count):
            start, rank, column, width = tables.places[at].tolist()
            stride = padded(inputs) + padded(width)
            values = (
                tables.elements[start : start + rank * stride].view(rank, stride) / LARGEST_VALUE
            )
            a, b = values[:, :inputs], values[:, padded(inputs) :][:, :width]
            delta = x[rows].float() @ a.T * tables.scales[at, :rank] @ b
            own = out[:, column : column + width]
            own[rows] = (own[rows] + delta).to(out.dtype)
