"""How the CPU lays out a head's block of a page: its values, and then its keys, transposed."""

import torch
from torch import Tensor

from stage.kernels.cpu.primitives.jit import Array, scalar
from stage.kernels.cpu.primitives.simd import is_bfloat16


def interleaved(dtype: torch.dtype) -> int:
    """Return how many steps of a dot product lie side by side. CPUs multiply bfloat16 in pairs."""
    return 2 if dtype == torch.bfloat16 else 1


@scalar
def steps_per_row(right: Array) -> int:
    """Return `interleaved` for an array's element type, inside a kernel."""
    return 2 if is_bfloat16(right) else 1


def values_in(pages: Tensor) -> Tensor:
    """View the values as [pages, layers, heads, 16 tokens / n, head_dim, n], n = `interleaved`."""
    *outer, _, _, head_dim = pages.shape
    return pages[:, :, :, 0].view(*outer, -1, head_dim, interleaved(pages.dtype))


def keys_in(pages: Tensor) -> Tensor:
    """View the keys as [pages, layers, heads, head_dim / n, 16, n], so a load serves 16 tokens."""
    *outer, _, tokens, _ = pages.shape
    return pages[:, :, :, 1].view(*outer, -1, tokens, interleaved(pages.dtype))


def copy_kv(pages: Tensor, copies: Tensor, layers: int) -> None:
    keys, values = keys_in(pages), values_in(pages)
    for page, token, first, times in copies.tolist():
        row, step = divmod(token, values.shape[-1])
        for stored in (values[page, :, :, row, :, step], keys[page, :, :, :, token]):
            planes = stored[first : first + (times + 1) * layers].unflatten(0, (-1, layers))
            planes[1:] = planes[0]
