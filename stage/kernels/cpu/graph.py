"""The CPU's counterpart of a CUDA graph: a function's calls, replayed on the same memory.

Each matmul evicts the interpreter and torch from the CPU's caches, so the code between kernels runs
cold. With few rows that code takes a seventh of a step. A graph replays only the kernels, so it
cannot follow a function that reads its tensors' values.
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
    """Run a kernel, and add it to the graph that is being recorded, if there is one."""
    kernel(*arguments)
    if (calls := _recording.get()) is not None:
        calls.append(partial(kernel, *arguments))


class CpuGraph(TorchFunctionMode):
    """A graph records kernel launches and torch operations, and keeps their tensors alive."""

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        super().__init__()
        self._calls: list[Call] = []
        self._keep_alive: list[Tensor] = []
        self._input = example.clone()
        token = _recording.set(self._calls)
        try:
            with self:
                self.result = function(self._input)
        finally:
            _recording.reset(token)

    def replay(self, x: Tensor) -> Tensor:
        self._input.copy_(x)
        for call in self._calls:
            call()
        return self.result

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        result = call()
        tensors = _tensors(result)
        self._keep_alive += tensors
        allocates = func in (torch.empty, torch.empty_like)
        if (tensors and not allocates) or func is Tensor.__setitem__:
            self._calls.append(partial(_rerun_into, call, tensors))
        return result


def _rerun_into(call: Call, outputs: list[Tensor]) -> None:
    for output, result in zip(outputs, _tensors(call()), strict=True):
        if output.data_ptr() != result.data_ptr():
            output.copy_(result)


def _tensors(result: object) -> list[Tensor]:
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Tensor)]
