"""Rotary position embeddings."""

import math

import torch
from torch import Tensor


def rope_table(positions: int, head_dim: int, theta: float, llama3: tuple[float, ...]) -> Tensor:
    """Return the cosines and sines of every position, as [positions, 2, head_dim / 2]."""
    frequencies = 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    if llama3:  # This scaling slows the low frequencies further, and keeps the high ones.
        factor, low, high, original_context = llama3
        smooth = ((original_context * frequencies / math.tau - low) / (high - low)).clamp(0, 1)
        frequencies *= smooth + (1 - smooth) / factor
    angles = torch.outer(torch.arange(positions), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
