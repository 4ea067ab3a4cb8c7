"""Makes a CPU kernel crash if it uses an array of its own after numba has freed it.

numba frees an array after the last use of its name, though a pointer into it may live on. That
does harm only if another thread is given the memory in the meantime, which no test could wait for.
"""

import ctypes
import mmap
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_int, c_long, c_size_t, c_uint, c_void_p

from llvmlite import binding
from numba.core.runtime import _nrt_python

_NAME, _NO_ACCESS, _MAP_FAILED = "MemInfo_alloc_aligned", 0, c_void_p(-1).value
_ANONYMOUS, _FIXED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0x10
_Free = CFUNCTYPE(None, c_void_p)
_map = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long)(
    ("mmap", ctypes.CDLL(None))
)
_api = CFUNCTYPE(POINTER(c_void_p))(_nrt_python.c_helpers["get_api"])()
_manage_memory = CFUNCTYPE(c_void_p, c_void_p, _Free)(_api[2])
_sizes = {}


@_Free
def _free(address):
    _map(address, _sizes.pop(address), _NO_ACCESS, _ANONYMOUS | _FIXED, -1, 0)


@CFUNCTYPE(c_void_p, c_size_t, c_uint)
def _allocate(size, _alignment):
    """Its floats start as NaN, so a kernel must also write them before it reads them."""
    address = _map(None, size := size + 1, mmap.PROT_READ | mmap.PROT_WRITE, _ANONYMOUS, -1, 0)
    if address == _MAP_FAILED:
        return None
    ctypes.memset(address, 0xFF, size)
    _sizes[address] = size
    return _manage_memory(address, _free)


# Kernels are linked to numba's allocator once, so they get one that calls whatever is chosen.
_chosen = c_void_p(_usual := _nrt_python.c_helpers[_NAME])
binding.initialize_native_target()
binding.initialize_native_asmprinter()
_engine = binding.create_mcjit_compiler(
    binding.parse_assembly(f"""
    define ptr @allocate(i64 %size, i32 %alignment) {{
        %chosen = load volatile ptr, ptr inttoptr (i64 {ctypes.addressof(_chosen)} to ptr)
        %memory = tail call ptr %chosen(i64 %size, i32 %alignment)
        ret ptr %memory
    }}"""),
    binding.Target.from_default_triple().create_target_machine(),
)
_nrt_python.c_helpers[_NAME] = _engine.get_function_address("allocate")


@contextmanager
def fenced():
    _chosen.value = ctypes.cast(_allocate, c_void_p).value
    try:
        yield
    finally:
        _chosen.value = _usual
