"""Norms and the gated activation."""

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels.gpu.jit import BLOCK_ELEMENTS, cdiv, kernel, next_power_of_2

_SILU_BLOCK = 1024


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float, dtype: torch.dtype) -> None:
        self._weight, self._eps, self._dtype = weight.float(), eps, dtype

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        assert x.is_contiguous() and (add is None or add.is_contiguous())
        rows, width = x.shape
        out, padded = torch.empty_like(x, dtype=self._dtype), next_power_of_2(width)
        block_rows = max(1, BLOCK_ELEMENTS // 2 // padded)
        _norm[(cdiv(rows, block_rows),)](
            out, x, add, self._weight, rows, self._eps, width, padded, block_rows, num_warps=8
        )
        return out


@kernel
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    add: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    offsets, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + offsets, mask, 0).to(tl.float32)
    if add is not None:
        values += tl.load(add + offsets, mask, 0).to(tl.float32)
        tl.store(x + offsets, values, mask)
    scale = tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + eps)[:, None]
    tl.store(out + offsets, values * scale * tl.load(weight + column, column < WIDTH), mask)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    assert gate_up.is_contiguous()
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _silu_and_mul[(cdiv(rows * width, _SILU_BLOCK),)](out, gate_up, rows, width, _SILU_BLOCK)
    return out


@kernel
def _silu_and_mul(
    out: tl.tensor, gate_up: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = offsets // WIDTH
    gates, mask = gate_up + offsets + row * WIDTH, row < rows
    gate, up = tl.load(gates, mask).to(tl.float32), tl.load(gates + WIDTH, mask).to(tl.float32)
    tl.store(out + offsets, gate / (1 + tl.exp(-gate)) * up, mask)
