"""Exit gates, which give the probability that a token leaves the loop now."""

from collections.abc import Callable

import torch
from torch import Tensor

from stage.kernels.quantization import Weight

Gate = Callable[[Tensor], Tensor]  # from hidden states to one probability for each row


def linear_gate(weight: Weight, bias: Tensor, device: torch.device) -> Gate:
    row = weight if isinstance(weight, Tensor) else weight.dequantize()
    row, bias = (each.to(device, torch.float32, copy=True) for each in (row, bias))
    return lambda state: torch.sigmoid((state * row).sum(dim=1) + bias)


def random_gate(width: int, device: torch.device) -> Gate:
    """Return an untrained gate, the same on every worker, to give the scheduler varied exits."""
    weight = torch.randn(width, generator=torch.Generator().manual_seed(0))
    return linear_gate(weight / width**0.5, torch.zeros(1), device)
