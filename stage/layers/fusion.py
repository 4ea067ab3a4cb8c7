"""Joins the weights of several layers, so that one kernel multiplies by all of them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stage.kernels.quantization import QuantizedWeight, Weight


def fuse(parts: Sequence[Weight]) -> Weight:
    """Return one weight with the outputs of all parts. Each row keeps its own scales."""
    if len(parts) == 1:
        return parts[0]
    if plain := [part for part in parts if isinstance(part, Tensor)]:
        return torch.cat(plain)
    narrow = [part for part in parts if isinstance(part, QuantizedWeight)]
    values, scales = torch.cat([p.values for p in narrow]), torch.cat([p.scales for p in narrow])
    return replace(narrow[0], values=values, scales=scales)
