"""The compiled kernels on disk, which a host's workers share and fill together."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock, Timeout
from numba.core.caching import FunctionCache

from stage.kernels.disk_cache import cache_home, source_digest, writable

log = logging.getLogger(__name__)

Missing = dict[tuple["SharedCache", Any], None]  # entries with their signatures, in order of use

_POLL_INTERVAL_S = 0.05
_missing: ContextVar[Missing | None] = ContextVar("missing", default=None)

# The folder is named after all sources, since numba checks only a kernel's own file.
_HOME = os.environ.get("NUMBA_CACHE_DIR") or cache_home()
numba.config.CACHE_DIR = str(writable(Path(_HOME, source_digest(Path(__file__).parents[1]))))


class _NotCompiledError(Exception):
    pass


class SharedCache(FunctionCache):  # type: ignore[misc]
    """Processes take turns to compile an entry, and a fault of the disk costs only time.

    So all but one find it here, and no two give the same file name to different signatures.
    """

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func)
        self.lock_file = Path(self.cache_path, f"{dispatcher.py_func.__qualname__}.lock")
        self._dispatcher, self.load_or_compile = dispatcher, dispatcher.compile
        dispatcher._cache, dispatcher.compile = self, self.compile

    def compile(self, signature: Any) -> Any:
        if (missing := _missing.get()) is not None and not self.has(signature):
            missing[self, signature] = None
            raise _NotCompiledError
        with FileLock(self.lock_file):
            return self.load_or_compile(signature)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception as error:  # unpickling can fail in any way
            log.warning("a kernel in %s is corrupt (%r); compiling it", self.cache_path, error)
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            log.warning("cannot keep a kernel in %s (%s)", self.cache_path, error)

    def has(self, signature: Any) -> bool:
        with suppress(Exception):  # `load_overload` reports it
            key = self._index_key(signature, self._dispatcher.targetctx.codegen())
            return key in self._cache_file._load_index()
        return False


@contextmanager
def without_compiling(missing: Missing) -> Iterator[None]:
    """End the block at an entry that would have to be compiled, and add that to `missing`."""
    token = _missing.set(missing)
    with suppress(_NotCompiledError):
        yield
    _missing.reset(token)


def compile_all(missing: Missing, report: Callable[[int, int], None]) -> None:
    """Share the work with other processes, by taking what none is at. Report (done, total)."""
    pending = list(missing)
    while pending:
        for cache, signature in list(pending):
            with suppress(Timeout), FileLock(cache.lock_file, timeout=0):
                report(sum(each.has(its) for each, its in missing), len(missing))
                cache.load_or_compile(signature)
                pending.remove((cache, signature))
        time.sleep(_POLL_INTERVAL_S if pending else 0)
