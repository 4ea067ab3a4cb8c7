"""Exit gates, which say how sure it is that a token may leave the loop now."""

from collections.abc import Callable

import torch
from torch import Tensor

# From the hidden states before and after a loop to one number for each row.
Gate = Callable[[Tensor, Tensor], Tensor]


def linear_gate(row: Tensor, bias: Tensor) -> Gate:
    return lambda _, state: torch.sigmoid((state * row).sum(dim=1) + bias)


def convergence_gate(width: int) -> Gate:
    """Return a gate that is 1 less the relative change of a state's first `width` numbers."""

    def gate(before: Tensor, after: Tensor) -> Tensor:
        change, size = (
            each[:, :width].square().sum(dim=1).sqrt() for each in (after - before, after)
        )
        return 1 - change / size

    return gate


def random_gate(width: int, device: torch.device) -> Gate:
    """Return an untrained gate, the same on every worker, to give the scheduler varied exits."""
    weight = torch.randn(width, generator=torch.Generator().manual_seed(0))
    return linear_gate((weight / width**0.5).to(device), torch.zeros(1, device=device))
