"""How kernels are declared. Upper-case parameters are fixed for a model, and compiled in."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from stage.api import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
INFINITY = tl.constexpr(float("inf"))
BLOCK_ELEMENTS = 4096  # for one program of a kernel that only streams through memory

Decorator = Callable[[Callable[..., Any]], Any]
helper: Decorator = triton.jit
# Triton would compile again whenever `rows` or `layer` became 1 or a multiple of 16.
kernel: Decorator = triton.jit(do_not_specialize=["rows", "layer"])


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def cdiv(total: int, size: int) -> int:
    return -(-total // size)
