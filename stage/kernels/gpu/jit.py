"""How kernels are declared. Upper-case parameters are fixed for a model, and compiled in."""

from collections.abc import Callable
from typing import Any, cast

import triton
import triton.language as tl

from stage.api import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
INFINITY = tl.constexpr(float("inf"))
BLOCK_ELEMENTS = 4096  # for one program of a kernel that only streams through memory

# Triton would compile again whenever `rows` or `layer` became 1 or a multiple of 16.
kernel = cast(
    "Callable[[Callable[..., Any]], Any]", triton.jit(do_not_specialize=["rows", "layer"])
)
helper = cast("Callable[[Callable[..., Any]], Any]", triton.jit)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def cdiv(total: int, size: int) -> int:
    return -(-total // size)
