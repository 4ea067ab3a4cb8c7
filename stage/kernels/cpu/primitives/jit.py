"""How kernels are compiled and cached, and how tensors reach them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.core.codegen import get_host_cpu_features
from numpy.typing import NDArray
from torch import Tensor

from stage.kernels.cpu.primitives.cache import SharedCache
from stage.kernels.quantization import E8M0, FP8

Array = NDArray[Any]
Pointer = Any  # to elements of one type, from `simd.address`
Handle = tuple[Any, ...]  # a matrix as (address, rows, columns, a value of its element type)
Function = TypeVar("Function", bound=Callable[..., Any])

# In compiled code, `int` leaves an int32 as it is, and this widens it. It also hides a constant,
# for which numba would compile a callee once more.
as_index = cast("Callable[[Any], int]", np.intp)

# numba has no narrow floats, so each is passed as an integer type: `simd` lists what they mean.
_STAND_INS = {
    torch.bfloat16: torch.int16,
    torch.float16: torch.uint16,
    FP8: torch.uint8,
    E8M0: torch.int8,
}
_NO_VECTOR = np.zeros(0, np.float32)


def array(tensor: Tensor) -> Array:
    """Return a numpy view of the tensor that a kernel can take."""
    stand_in = _STAND_INS.get(tensor.dtype)
    return (tensor.view(stand_in) if stand_in else tensor).numpy()


def optional_array(vector: Tensor | None) -> Array:
    """Return a float32 vector, or an empty one. For None, a kernel would be compiled once more."""
    return _NO_VECTOR if vector is None else vector.numpy()


_HANDLED = torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.uint32
_ELEMENTS = {dtype: array(torch.zeros(1, dtype=dtype))[0] for dtype in _HANDLED}


def handle(matrix: Tensor) -> Handle:
    """Describe a matrix for `simd.unpack`, at a quarter of the cost of `array`.

    The handle does not keep the tensor alive.
    """
    assert matrix.is_contiguous()
    return matrix.data_ptr(), *matrix.shape, _ELEMENTS[matrix.dtype]


def strided_handle(tensor: Tensor) -> Handle:
    """Describe a tensor as (address, bytes between rows, bytes between heads, an element)."""
    row, head = (tensor.itemsize * stride for stride in tensor.stride()[:2])
    return tensor.data_ptr(), row, head, _ELEMENTS[tensor.dtype]


_TARGET: str | None = numba.config.CPU_FEATURES  # set to compile for a lesser CPU than this one
FEATURES = frozenset(
    name[1:]
    for name in (get_host_cpu_features() if _TARGET is None else _TARGET).split(",")
    if name.startswith("+")
)

_INTERNAL = {"no_cfunc_wrapper": True, "no_cpython_wrapper": True}


def _compiler(**options: Any) -> Callable[[Function], Function]:
    return cast("Callable[[Function], Function]", numba.njit(error_model="numpy", **options))


def entry(function: Function) -> Function:
    """Compile what Python calls. It releases the GIL, so that the transfer thread keeps running."""
    SharedCache(dispatcher := _compiler(nogil=True)(function))
    return dispatcher


# A helper may allocate. Its sums may be reordered, but NaN and infinity keep their meaning.
helper = _compiler(fastmath={"reassoc", "contract", "nsz"}, _nrt=True, **_INTERNAL)
# This is inlined and never reordered. It counts no references, so it cannot make arrays.
inline = _compiler(fastmath={"contract"}, forceinline=True, _nrt=False, **_INTERNAL)
