"""Captures calls as CUDA graphs. A call copies arguments in, replays, and copies outputs out.

The host waits for none of these. All graphs read their arguments from one static buffer. That is
safe because the stream runs in order: the next call's copy cannot overtake this call's graph. A
call that is of a rare kind or too large for the buffer has no graph, and runs eagerly.
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from stage.devices.base import Call, Column, Event, Outputs
from stage.devices.cuda import CudaRuntime, Work
from stage.devices.pinned_pool import PinnedPool

_STATIC_BYTES = 2**22
_ALIGNMENT = 16  # Triton would compile a kernel again for a pointer that is less aligned
_DTYPES = {name: getattr(torch, name) for name in ("uint8", "int32", "int64", "float32")}


def buckets(max_rows: int) -> list[int]:
    """Return the row counts to capture: 1, 2, 4, eights up to 64, then four to each doubling."""
    sizes = [1]
    while (last := sizes[-1]) < max_rows:
        sizes.append(min(max_rows, last + max(min(last, 8), 2 ** last.bit_length() // 8)))
    return sizes


@dataclass
class _StagedEvent:
    """This event holds the pinned memory of the calls before it until they are known to be done."""

    staging: PinnedPool
    cuda_event: Event | None = None
    blocks: list[Tensor] = field(default_factory=list)
    results: list[tuple[Outputs, Tensor]] = field(default_factory=list)

    def hold(self, size: int) -> Tensor:
        self.blocks.append(self.staging.allocate(size))
        return self.blocks[-1][:size]

    def query(self) -> bool:
        return self.cuda_event is not None and self.cuda_event.query()

    def synchronize(self) -> None:
        assert self.cuda_event is not None
        self.cuda_event.synchronize()
        for outputs, staged in self.results:
            outputs.append(staged.tolist())
        self.staging.free(self.blocks)
        self.blocks, self.results = [], []


class CudaGraphStream:
    def __init__(self, cuda: CudaRuntime, max_rows: int) -> None:
        self.buckets: Sequence[int] = buckets(max_rows)
        self._cuda = cuda
        self._static = torch.zeros(_STATIC_BYTES, dtype=torch.uint8, device=cuda.device)
        self._pool = cuda.graph_pool()
        self._graphs: dict[Hashable, Work] = {}
        self._next_event = _StagedEvent(PinnedPool(cuda.pinned))

    def padded(self, rows: int) -> int:
        return self.buckets[bisect_left(self.buckets, rows)]

    def capture(self, call: Call) -> None:
        if _key(call) in self._graphs:
            return
        staged = self._stage(call)
        if len(staged) <= _STATIC_BYTES:
            self._cuda.launch(partial(self._copy_in, staged))
            self._graphs[_key(call)] = self._cuda.capture(_bind(call, self._static), self._pool)
        self.record_event().synchronize()

    def run(self, call: Call) -> Outputs:
        staged, event, outputs = self._stage(call), self._next_event, Outputs()
        graph = self._graphs.get(_key(call)) if len(staged) <= _STATIC_BYTES else None

        def work() -> None:
            if graph:
                self._copy_in(staged)
                results = graph()
            else:
                results = _bind(call, staged.to(self._cuda.device, non_blocking=True))()
            for result in results:
                target = event.hold(result.nbytes).view(result.dtype).view(result.shape)
                event.results.append((outputs, target.copy_(result, non_blocking=True)))

        self._cuda.launch(work)
        return outputs

    def record_event(self) -> Event:
        event, self._next_event = self._next_event, _StagedEvent(self._next_event.staging)
        event.cuda_event = self._cuda.event()
        return event

    def _stage(self, call: Call) -> Tensor:
        """Copy the call's columns, and then its attention metadata, into one pinned block."""
        arrays = *call.columns, call.attn_metadata
        *starts, size = _offsets(arrays)
        staged = self._next_event.hold(size)
        raw = staged.numpy()
        for start, array in zip(starts, arrays, strict=True):
            raw[start : start + array.nbytes] = array.ravel().view(np.uint8)
        return staged

    def _copy_in(self, staged: Tensor) -> None:
        self._static[: len(staged)].copy_(staged, non_blocking=True)


def _key(call: Call) -> Hashable:
    return call.program, *call.options.items(), *(column.shape for column in call.columns)


def _offsets(arrays: Sequence[Column]) -> list[int]:
    return list(accumulate((a.nbytes + -a.nbytes % _ALIGNMENT for a in arrays), initial=0))


def _bind(call: Call, raw: Tensor) -> Work:
    """Bind the program to views of `raw`. The attention metadata follows the columns."""
    *starts, end = _offsets(call.columns)
    columns = [
        raw[start : start + column.nbytes].view(_DTYPES[column.dtype.name]).view(column.shape)
        for start, column in zip(starts, call.columns, strict=True)
    ]
    return partial(call.program, raw[end:].view(torch.int32), *columns, **call.options)
