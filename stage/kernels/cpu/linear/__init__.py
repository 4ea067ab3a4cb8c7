"""Matmuls of `Panels`, with the bias and the activation applied to each finished tile."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stage.kernels.base import GATE_CURVES, LinearKind
from stage.kernels.cpu.graph import launch
from stage.kernels.cpu.linear import on_amx, on_vectors
from stage.kernels.cpu.linear.offsets import offsets_for
from stage.kernels.cpu.linear.panels import Panels
from stage.kernels.cpu.linear.tasks import ENCODED_ROWS, encode_rows
from stage.kernels.cpu.memory import Arena
from stage.kernels.cpu.primitives import amx, tile
from stage.kernels.cpu.primitives.jit import Array, array, handle
from stage.kernels.cpu.primitives.products import INPUTS_PER_WORD
from stage.kernels.cpu.primitives.softmax import GELU, NO_CURVE, SQUARED_RELU
from stage.kernels.quantization import Weight

_WORTH_WIDENING = 16  # rows in a block; with fewer, integer dot products beat AMX
_CURVES = GATE_CURVES | {LinearKind.SQUARED_RELU: SQUARED_RELU, LinearKind.GELU: GELU}
_NO_FACTORS = torch.zeros(1, 2)


class PanelLinear:
    def __init__(
        self, panels: Panels, bias: Tensor | None, kind: LinearKind, dtype: torch.dtype
    ) -> None:
        self._panels, self._dtype, self.lookup = panels, dtype, panels.rows
        arrays = panels.arrays(bias)
        offsets = offsets_for(arrays.values.shape[1], arrays.values.strides[1])
        self._operands = panels.each, arrays, offsets, _CURVES.get(kind, NO_CURVE)
        self._orders = None if panels.orders is None else array(panels.orders)
        if amx.serves(dtype):  # A warm-up may have too few rows to compile this kernel.
            self._multiply(torch.empty(0, panels.inputs, dtype=dtype), None, uses_amx=True)

    def __call__(self, x: Tensor, blocks: Array | None = None) -> Tensor:
        block_rows = x.shape[0] if blocks is None else x.shape[0] // len(blocks)
        prefers_amx = self._panels.left == self._dtype or block_rows >= _WORTH_WIDENING
        return self._multiply(x, blocks, prefers_amx and amx.serves(self._dtype))

    def _multiply(self, x: Tensor, blocks: Array | None, uses_amx: bool) -> Tensor:
        panels, rows = self._panels, x.shape[0]
        if blocks is None:
            blocks = _even_blocks(rows, uses_amx)
        if uses_amx:
            depth = panels.depth + -panels.depth % amx.STEP
            kernel, left = on_amx.matmul, self._encode(x, blocks, self._dtype, depth, depth)[:1]
        else:
            left = self._encode(x, blocks, panels.left, panels.depth, panels.stretch)
            kernel = on_vectors.matmul
        out, tasks = torch.empty(rows, panels.outputs, dtype=self._dtype), len(blocks) * panels.each
        launch(kernel, tasks, *map(handle, (out, *left)), blocks, *self._operands)
        return out

    def _encode(
        self, x: Tensor, blocks: Array, dtype: torch.dtype, depth: int, stretch: int
    ) -> list[Tensor]:
        """Return the inputs as the left operand, and the factors of each row's stretches."""
        rows, inputs = x.shape
        if (x.dtype, inputs) == (dtype, depth) and self._orders is None:
            return [x, _NO_FACTORS]
        left = torch.empty(rows, depth // INPUTS_PER_WORD.get(dtype, 1), dtype=dtype)
        factors = torch.empty(rows, 2 * depth // stretch)
        pieces = -(-min(rows, on_amx.BLOCK_ROWS) // ENCODED_ROWS)
        how = blocks, pieces, self._orders, stretch
        launch(encode_rows, len(blocks) * pieces, handle(left), handle(factors), handle(x), *how)
        return [left, factors]


class HeadLinear:
    """Each head is multiplied as an expert would be, so the rows are first grouped by head."""

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, arena: Arena) -> None:
        panels = Panels(weights[0], len(weights), False, dtype, arena)
        for head, weight in enumerate(weights):
            panels.store(head, weight)
        self._linear = PanelLinear(panels, None, LinearKind.PLAIN, dtype)

    def __call__(self, x: Tensor, /) -> Tensor:
        rows, heads, _ = x.shape
        grouped = x.transpose(0, 1).flatten(0, 1).contiguous()
        starts = np.arange(heads)[:, None, None] * np.array([1, rows, rows])
        out = self._linear(grouped, (starts + _even_blocks(rows, False)).reshape(-1, 3))
        return out.view(heads, rows, -1).transpose(0, 1)


@cache
def _even_blocks(rows: int, uses_amx: bool) -> Array:
    tile_rows = amx.ROWS if uses_amx else tile.ROWS
    block_rows = on_amx.BLOCK_ROWS if uses_amx else on_vectors.BLOCK_ROWS
    tiles, count = -(-rows // tile_rows), -(-rows // block_rows)
    bounds = np.minimum(rows, tiles * np.arange(count + 1) // max(count, 1) * tile_rows)
    return np.stack([np.zeros(count, np.intp), bounds[:-1], bounds[1:]], axis=1)
