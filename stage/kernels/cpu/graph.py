"""Recording the calls that a function makes, so as to repeat them on the same memory.

Each matmul sweeps the interpreter and torch out of the CPU's caches, so the code between kernels
runs cold. With few rows that is a seventh of a step. A tape leaves only the kernels, as a CUDA
graph does, and likewise cannot follow a function that reads its tensors' values.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Call = Callable[[], object]

_recording: ContextVar[list[Call] | None] = ContextVar("recording", default=None)


def launch(kernel: Callable[..., None], *arguments: Any) -> None:
    """Run a kernel, and put it on the tape if one is being recorded."""
    kernel(*arguments)
    if (calls := _recording.get()) is not None:
        calls.append(partial(kernel, *arguments))


class CpuGraph(TorchFunctionMode):
    """Records launches and torch's own operations, and keeps every tensor that they made."""

    def __init__(self, function: Callable[[Tensor], Tensor], first: Tensor) -> None:
        super().__init__()
        self._calls: list[Call] = []
        self._kept: list[Tensor] = []
        self._given = first.clone()
        token = _recording.set(self._calls)
        try:
            with self:
                self.result = function(self._given)
        finally:
            _recording.reset(token)

    def replay(self, given: Tensor) -> Tensor:
        self._given.copy_(given)
        for call in self._calls:
            call()
        return self.result

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        result = call()
        tensors = _tensors(result)
        self._kept += tensors
        allocates = func in (torch.empty, torch.empty_like)
        if (tensors and not allocates) or func is Tensor.__setitem__:
            self._calls.append(partial(_again, call, tensors))
        return result


def _again(call: Call, first_results: list[Tensor]) -> None:
    for first, result in zip(first_results, _tensors(call()), strict=True):
        if first.data_ptr() != result.data_ptr():
            first.copy_(result)


def _tensors(result: object) -> list[Tensor]:
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Tensor)]
