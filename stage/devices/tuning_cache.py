"""The tuner's choices on disk: one JSON file for each card, type and set of versions."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
import triton
from filelock import FileLock

from stage.devices.cuda import CudaRuntime
from stage.kernels import gpu
from stage.kernels.disk_cache import cache_home, source_digest
from stage.kernels.gpu.attention import flash
from stage.kernels.gpu.trials import Trial

log = logging.getLogger(__name__)


class TuningCache:
    """The cache maps each operation's name, which holds its shape, to its best candidate."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_writable = path, True
        self._choices = _read(path)

    def find(self, trial: Trial) -> object | None:
        stored = self._choices.get(trial.operation + trial.variant)
        return next((each for each in trial.candidates if str(each) == stored), None)

    def store(self, trial: Trial, candidate: object) -> None:
        self._write(trial.operation + trial.variant, str(candidate))

    def has_faulted(self, trial: Trial, candidate: object) -> bool:
        return f"{trial.operation}{trial.variant} by {candidate}" in self._choices

    def store_fault(self, trial: Trial, candidate: object) -> None:
        self._write(f"{trial.operation}{trial.variant} by {candidate}", "faulted")

    def _write(self, key: str, value: str) -> None:
        self._choices[key] = value
        if not self._is_writable:
            return
        try:
            draft = self._path.with_suffix(".draft")
            draft.write_text(json.dumps(self._choices, indent=2), encoding="utf-8")
            draft.replace(self._path)
        except OSError as error:
            log.warning("cannot keep the tuning (%s); set XDG_CACHE_HOME to another folder", error)
            self._is_writable = False


@contextmanager
def open_cache(cuda: CudaRuntime, dtype: torch.dtype) -> Iterator[TuningCache]:
    """Hold the cache's lock, so that one of a host's workers searches and the others then read."""
    libraries = torch.__version__, triton.__version__, flash.version()
    versions = *libraries, source_digest(Path(gpu.__file__).parent)
    key = repr((cuda.name, cuda.capability, cuda.processors, dtype, versions))
    path = cache_home() / "tuning" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only cache can still be read
            path.parent.mkdir(parents=True, exist_ok=True)
            # This lock polls. A worker that waited with no use of the CPU would count as stuck.
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield TuningCache(path)


def _read(path: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        log.warning("cannot read %s (%s), so the kernels are tuned again", path, error)
        return {}
