"""Launching kernels, and the CPU's counterpart of a CUDA graph: launches replayed on fixed memory.

Each matmul evicts the interpreter and torch from the CPU's caches, so the code between kernels runs
cold. That code would take up to a seventh of a pass. A graph replays consecutive kernels without
the interpreter, so it cannot follow a function that reads its tensors' values.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stage.kernels.cpu.primitives.cache import Missing, without_compiling
from stage.kernels.cpu.primitives.jit import Array
from stage.kernels.cpu.primitives.jobs import Kernel, bind
from stage.kernels.cpu.primitives.pool import Pool

Call = Callable[[], object]

POOL = Pool()
DRY_RUN: ContextVar["DryRun | None"] = ContextVar("dry run", default=None)
_recording: ContextVar["CpuGraph | None"] = ContextVar("recording", default=None)


def launch(kernel: Kernel, tasks: int, *arguments: Any) -> None:
    """Run a kernel, or only add it to the graph that is being recorded, if there is one."""
    if dry_run := DRY_RUN.get():
        with without_compiling(dry_run.missing):
            bind(kernel, tasks, arguments)
    elif graph := _recording.get():
        graph.record(bind(kernel, tasks, arguments), arguments)
    else:
        POOL.run(bind(kernel, tasks, arguments))


def communicate(collective: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
    """Like a kernel, a collective runs neither in a dry run nor while it is being recorded."""
    if graph := _recording.get():
        graph.record_call(partial(collective, *tensors), tensors)
    elif not DRY_RUN.get():
        collective(*tensors)


class DryRun(TorchFunctionMode):
    """A dry run finds the kernels that are not compiled yet. None runs, and all outputs are 0."""

    def __init__(self, trial: Call) -> None:
        super().__init__()
        self.missing: Missing = {}
        token = DRY_RUN.set(self)
        try:
            with self:
                trial()
        finally:
            DRY_RUN.reset(token)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func in (torch.empty, torch.empty_like) else result


class GraphMemory:
    """Memory for activations that is never returned, so graphs may reuse what was freed.

    Graphs that share it must not run at the same time, and each may overwrite the others' results.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by the logarithm of their size

    def empty_like(self, tensor: Tensor) -> Tensor:
        free = self._free[bits := (tensor.nbytes - 1).bit_length()]
        block = free.pop() if free else torch.empty(2**bits, dtype=torch.uint8)
        owner = block.numpy()  # which lives as long as any view of the new tensor
        weakref.finalize(owner, free.append, block)
        return torch.from_numpy(owner)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


class CpuGraph(TorchFunctionMode):
    """A graph records kernel launches and torch operations, and keeps their arguments alive.

    It takes `inputs` for its own. No kernel runs until the first replay.
    """

    def __init__(
        self, function: Callable[..., Tensor], memory: GraphMemory, *inputs: Tensor
    ) -> None:
        super().__init__()
        self._memory = memory
        self._recorded: list[Call | Array] = []
        self._keep_alive: list[object] = []
        self._inputs = inputs
        self._held = [*inputs]
        token = _recording.set(self)
        try:
            with self:
                self._result = function(*self._inputs)
        finally:
            _recording.reset(token)
        self._calls: list[Any] = []
        for are_calls, group in groupby(self._recorded, callable):
            steps: list[Any] = list(group)
            self._calls += steps if are_calls else [partial(POOL.run, np.concatenate(steps))]

    @property
    def held_bytes(self) -> int:
        """The size of its inputs, its result and all that torch's operations returned."""
        storages = [tensor.untyped_storage() for tensor in (*self._held, self._result)]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    def replay(self, *inputs: Tensor) -> Tensor:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        for call in self._calls:
            call()
        return self._result

    def record(self, job: Array, used: object) -> None:
        self._recorded.append(job)
        self._keep_alive.append(used)

    def record_call(self, call: Call, held: Iterable[Tensor]) -> None:
        self._recorded.append(call)
        self._held += held

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        result = call()
        if func in (torch.empty, torch.empty_like):
            return self._memory.empty_like(result)
        if (tensors := _tensors(result)) or func is Tensor.__setitem__:
            self.record_call(partial(_rerun_into, call, tensors), tensors)
        return result


def _rerun_into(call: Call, outputs: list[Tensor]) -> None:
    for output, result in zip(outputs, _tensors(call()), strict=True):
        if output.data_ptr() != result.data_ptr():
            output.copy_(result)


def _tensors(result: object) -> list[Tensor]:
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Tensor)]
