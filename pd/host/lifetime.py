"""Leaving no process and no folder behind, even after SIGKILL."""

import ctypes
import fcntl
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PREFIX, _MARK = "pdloop-", "pdloop.lock"


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, since it may be frozen by then.

    It ignores SIGTERM, which systemd sends to all of a service's processes, so that it can drain.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)


@contextmanager
def private_folder(parent: Path) -> Iterator[Path]:
    """Make a temporary folder, after clearing those that a killed start has left beside it.

    A folder is locked for as long as its owner lives, and is marked only once it is locked.
    """
    for mark in parent.glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(OSError), _locked(mark.parent):
            shutil.rmtree(mark.parent)
    with (
        tempfile.TemporaryDirectory(None, _PREFIX, parent, ignore_cleanup_errors=True) as name,
        _locked(folder := Path(name)),
    ):
        (folder / _MARK).touch()
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid != os.getuid():
            raise PermissionError(f"{folder} is another user's")
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
