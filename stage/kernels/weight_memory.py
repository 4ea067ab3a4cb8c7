"""The memory in which layers hold their weights, so that new weights can take their place.

Graphs hold the addresses of weights. So an update builds the model once more, and each tensor that
its layers ask for is the one that the first build got. The second model is then thrown away.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from stage.api import NeedsRestart
from stage.kernels.quantization import Weight

OTHER_FORM = "the new weights take another form in memory, as those of another type do"


class WeightMemory:
    """Whatever a layer derives from the checkpoint's values and holds must come from here."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._held: list[Tensor] = []
        self._is_building = False
        self._reused: Iterator[Tensor] | None = None

    @contextmanager
    def building(self) -> Iterator[None]:
        """Remember the tensors of the first model that is built, and give them to each later."""
        self._is_building, self._reused = True, iter(self._held) if self._held else None
        try:
            yield
            if self._reused and next(self._reused, None) is not None:
                raise NeedsRestart(OTHER_FORM)
        finally:
            self._is_building, self._reused = False, None

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._reused:
            tensor = next(self._reused, None)
            if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):
                raise NeedsRestart(OTHER_FORM)
            return tensor
        tensor = self._new(shape, dtype)
        if self._is_building:
            self._held.append(tensor)
        return tensor

    def keep(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a contiguous copy on the device, of this type or else of its own."""
        if values.is_meta:
            return torch.empty(values.shape, dtype=dtype or values.dtype, device="meta")
        return self.allocate(values.shape, dtype or values.dtype).copy_(values)

    def keep_any(self, values: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
        return None if values is None else self.keep(values, dtype)

    def keep_weight(self, weight: Weight, dtype: torch.dtype) -> Weight:
        """Keep a plain weight in this type, or one of low bits as it is."""
        if isinstance(weight, Tensor):
            return self.keep(weight, dtype)
        tensors = {name: each for name, each in vars(weight).items() if isinstance(each, Tensor)}
        return replace(weight, **{name: self.keep(each) for name, each in tensors.items()})  # type: ignore[arg-type]

    def adopt(self, opaque: Tensor) -> Tensor:
        """Keep a tensor whose layout only the library that made it knows."""
        if self._reused:
            return self.allocate(opaque.shape, opaque.dtype).copy_(opaque)
        if self._is_building:
            self._held.append(opaque)
        return opaque

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
