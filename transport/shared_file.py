"""Files in memory, which processes on one host share by their descriptors."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create_shared_file(name: str, size: int = 0) -> int:
    """Return the descriptor of a new file of zeros, which has no path and ends with its users.

    This calls the C library, since conda's builds of Python lack `os.memfd_create`.
    """
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    os.ftruncate(descriptor, size)
    return descriptor
