"""Dividing a kernel's tasks among threads whose speeds differ.

Each thread works through a run of neighbouring tasks, so that it can prefetch for its next one,
and then steals from the other threads' runs.
"""

# mypy: disallow-untyped-decorators=False
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from stage.kernels.cpu.primitives.jit import THREADS, Array, helper
from stage.kernels.cpu.primitives.simd import address

_NEXT, _STOP = 0, 1
_RUN_WORDS = 16  # so that no two runs share a cache line


@helper
def divide(count: int) -> Array:
    """Split the tasks into a run for each possible thread. Fewer threads take several runs each."""
    runs = np.empty((THREADS, _RUN_WORDS), np.intp)
    for thread in range(THREADS):
        runs[thread, _NEXT] = count * thread // THREADS
        runs[thread, _STOP] = count * (thread + 1) // THREADS
    return runs


@helper
def claim(runs: Array, thread: int) -> int:
    """Claim the next task, or return -1. If this were a generator, numba would leak `runs`."""
    for turn in range(len(runs)):
        run = (np.intp(thread) + turn) % len(runs)
        if runs[run, _NEXT] < runs[run, _STOP]:
            task = _fetch_and_add(address(runs, (run, _NEXT)))
            if task < runs[run, _STOP]:
                return task  # type: ignore[no-any-return]
    return -1


@intrinsic
def _fetch_and_add(_: Any, counter: Any) -> Any:
    """Add one atomically, and return the previous value."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], context.get_constant(types.intp, 1), "monotonic")

    return types.intp(counter), generate
