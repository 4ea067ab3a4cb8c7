"""How the CPU lays out a head's block of a page: its values, and then its keys, transposed."""

import torch
from torch import Tensor


def interleaved(dtype: torch.dtype) -> int:
    """How many steps of a sum lie side by side in memory. CPUs multiply bfloat16 in pairs."""
    return 2 if dtype == torch.bfloat16 else 1


def values_in(pages: Tensor) -> Tensor:
    """[pages, KV layers, KV heads, 16 tokens / n, head_dim, n], with n `interleaved`."""
    *outer, _, _, head_dim = pages.shape
    return pages[:, :, :, 0].view(*outer, -1, head_dim, interleaved(pages.dtype))


def keys_in(pages: Tensor) -> Tensor:
    """[pages, KV layers, KV heads, head_dim / n, 16 tokens, n]: a load serves 16 tokens."""
    *outer, _, tokens, _ = pages.shape
    return pages[:, :, :, 1].view(*outer, -1, tokens, interleaved(pages.dtype))


def copy_kv(pages: Tensor, copies: Tensor, layers: int) -> None:
    keys, values = keys_in(pages), values_in(pages)
    for page, token, first, times in copies.tolist():
        row, step = divmod(token, values.shape[-1])
        for stored in (values[page, :, :, row, :, step], keys[page, :, :, :, token]):
            runs = stored[first : first + (times + 1) * layers].unflatten(0, (-1, layers))
            runs[1:] = runs[0]
