"""Keeping a peer's GPU memory mapped for as long as the peer is connected, and no longer.

A mapping keeps memory allocated after its owner has died. UCX's cache never drops one, so a dead
worker's pool would leave no room for its replacement. With the cache off, UCX opens and closes the
mapping around each read. The driver counts those opens, so while one more is held here, they only
change the count.
"""

import ctypes
import logging
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from transport.memory import IpcHandle, Region

log = logging.getLogger(__name__)

_LAZY_ENABLE_PEER_ACCESS = 1


class _MemHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def export(regions: Iterable[Region]) -> tuple[IpcHandle, ...]:
    """Return the handles by which processes of this host can map the regions that are on a GPU."""
    handles = []
    for region in regions:
        base, handle = ctypes.c_uint64(), _MemHandle()
        if region.kind == "VRAM" and not (
            _driver().cuMemGetAddressRange_v2(
                ctypes.pointer(base), None, ctypes.c_uint64(region.address)
            )
            or _driver().cuIpcGetMemHandle(ctypes.pointer(handle), base)
        ):
            handles.append(IpcHandle(_host(), bytes(handle)))
    return tuple(handles)


def keep_mapped(peer: str, handles: Iterable[IpcHandle]) -> ExitStack:
    """Map a peer's memory into this thread's CUDA context, until the result is closed."""
    mappings = ExitStack()
    for handle in handles:
        if handle.host != _host():
            continue
        address, opaque = ctypes.c_uint64(), _MemHandle.from_buffer_copy(handle.opaque)
        if error := _driver().cuIpcOpenMemHandle_v2(
            ctypes.pointer(address), opaque, _LAZY_ENABLE_PEER_ACCESS
        ):
            log.warning(
                "cannot map the GPU memory of %s (CUDA error %d); unless it has just died, reads "
                "from it take a slower path, so check peer access with `nvidia-smi topo -p2p r`",
                peer,
                error,
            )
            break
        mappings.callback(_driver().cuIpcCloseMemHandle, address)
    return mappings


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _host() -> str:
    """Return a name that all containers of this host share, and that no other host has."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
