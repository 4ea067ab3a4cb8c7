"""What threads need from the CPU and the C library, inside compiled code."""

# mypy: disallow-untyped-decorators=False
import os
from time import CLOCK_MONOTONIC
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stage.kernels.cpu.primitives.jit import as_index, helper
from stage.kernels.cpu.primitives.simd import I32, address, emit_call

_WORDS = types.CPointer(types.intp)

sched_yield = types.ExternalFunction("sched_yield", types.intc())
usleep = types.ExternalFunction("usleep", types.intc(types.uintc))
sem_init = types.ExternalFunction("sem_init", types.intc(_WORDS, types.intc, types.uintc))
sem_wait = types.ExternalFunction("sem_wait", types.intc(_WORDS))
sem_post = types.ExternalFunction("sem_post", types.intc(_WORDS))
_pread = types.ExternalFunction(
    "pread", types.intp(types.intc, types.CPointer(types.uint8), types.intp, types.intp)
)


def open_scheduler_statistics() -> int:
    """Open those of the calling thread. Return -1 if Linux was built without them."""
    try:
        return os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except FileNotFoundError:
        return -1


@helper
def queued_ns(statistics: int) -> int:
    """Return the second of those figures: how long the thread has waited behind other threads.

    It leaves out time that the host of a virtual machine has stolen from the running thread.
    """
    text, spaces, figure = np.empty(64, np.uint8), 0, 0
    for index in range(_pread(statistics, address(text, (0,)), len(text), 0)):
        if text[index] == ord(" "):
            spaces += 1
        elif spaces == 1:
            figure = 10 * figure + as_index(text[index]) - ord("0")
    return figure


@intrinsic
def monotonic_ns(_: Any) -> Any:
    def generate(_c: Any, builder: Any, _s: Any, _a: Any) -> Any:
        word = cgutils.intp_t
        time = cgutils.alloca_once(builder, word, size=2)
        emit_call(builder, "clock_gettime", I32, [I32(CLOCK_MONOTONIC), time])
        seconds, rest = (builder.load(builder.gep(time, [I32(i)])) for i in range(2))
        return builder.add(builder.mul(seconds, word(10**9)), rest)

    return types.intp(), generate


@intrinsic
def atomic_load(_: Any, source: Any) -> Any:
    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", source.dtype.bitwidth // 8)

    return source.dtype(source), generate


@intrinsic
def atomic_add(_: Any, target: Any, amount: Any) -> Any:
    """Add to a word, and return its previous value."""
    signature = types.intp(_WORDS, types.intp)
    return signature, lambda _c, builder, _s, args: builder.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def compare_and_swap(_: Any, target: Any, expected: Any, value: Any) -> Any:
    """Set a word if it has the expected value, and return whether it had."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(_WORDS, types.intp, types.intp), generate
