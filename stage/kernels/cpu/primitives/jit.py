"""How kernels are compiled and cached, and how tensors reach them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.core.codegen import get_host_cpu_features
from numpy.typing import NDArray
from torch import Tensor

from stage.kernels.disk_cache import cache_home, source_digest

Array = NDArray[Any]
Handle = tuple[Any, ...]  # a matrix as (address, rows, columns, a value of its element type)
Function = TypeVar("Function", bound=Callable[..., Any])

# numba has no 16-bit floats, so they are passed as integers, whose signedness tells which kind.
_INTEGER_TYPES = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
_ELEMENTS = {torch.bfloat16: np.int16(0), torch.float16: np.uint16(0), torch.float32: np.float32(0)}


def handle(matrix: Tensor) -> Handle:
    """Describe a matrix for `simd.unpack`, at a quarter of the cost of `array`.

    The handle does not keep the tensor alive.
    """
    assert matrix.is_contiguous()
    return matrix.data_ptr(), *matrix.shape, _ELEMENTS[matrix.dtype]


def array(tensor: Tensor) -> Array:
    """Return a numpy view of the tensor that a kernel can take."""
    integer_type = _INTEGER_TYPES.get(tensor.dtype)
    return (tensor.view(integer_type) if integer_type else tensor).numpy()


THREADS: int = numba.config.NUMBA_NUM_THREADS
_TARGET: str | None = numba.config.CPU_FEATURES  # set to compile for a lesser CPU than this one
FEATURES = frozenset(
    name[1:]
    for name in (get_host_cpu_features() if _TARGET is None else _TARGET).split(",")
    if name.startswith("+")
)


def set_num_threads(count: int) -> None:
    """Set how many threads the calling thread's kernels use, up to NUMBA_NUM_THREADS."""
    if THREADS > 1:
        numba.set_num_threads(count)
        torch.set_num_threads(count)  # comes second, since numba's first call also changes it


def _cache_folder() -> Path:
    """Name the cache folder after all sources, since numba checks only a kernel's own file."""
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_home())
    return folder / source_digest(Path(__file__).parents[1]) / f"threads-{THREADS}"


numba.config.CACHE_DIR = str(_cache_folder())


def _compiler(**options: Any) -> Callable[[Function], Function]:
    return cast("Callable[[Function], Function]", numba.njit(error_model="numpy", **options))


# Sums may be reordered, so that loops vectorise, but NaN and infinity keep their meaning.
_REORDER = {"reassoc", "contract", "nsz"}

# Kernels release the GIL, because the transfer thread must keep running beside them.
# With one thread, `prange` is a plain loop, which compiles and starts sooner.
kernel = _compiler(fastmath=_REORDER, nogil=True, cache=True, parallel=THREADS > 1)
serial_kernel = _compiler(fastmath=_REORDER, nogil=True, cache=True)
helper = _compiler(fastmath=_REORDER)
scalar = _compiler(fastmath={"contract"}, forceinline=True)  # inlined, and never reordered
