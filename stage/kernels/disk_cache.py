"""Where compiled and tuned kernels are kept between starts."""

import hashlib
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from stage.api import SetupError
from stage.kernels import base, noise

log = logging.getLogger(__name__)

HOME = Path(os.path.expanduser("~"))  # noqa: PTH111, since a container's user may have no home
_ADVICE = "set XDG_CACHE_HOME to a folder that can be written"


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or HOME / ".cache", "pdloop")


def writable(folder: Path) -> Path:
    """Return the folder, or else a temporary one that begins as a copy of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for each in (folder, *folder.glob("*/")):  # another user may have made some of them
            tempfile.TemporaryFile(dir=each).close()
        return folder
    except OSError as error:
        problem = f"cannot write to {folder} ({error.strerror})"
    try:
        stand_in = _private_folder() / folder.name
        with FileLock(f"{stand_in}.lock"):
            for path in filter(Path.is_file, folder.rglob("*")):
                if not (copy := stand_in / path.relative_to(folder)).exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    with suppress(OSError):
                        shutil.copyfile(path, copy)
    except OSError as error:
        raise SetupError(f"{problem}, nor to a temporary folder ({error}); {_ADVICE}") from None
    log.warning("%s, so kernels are kept in %s; %s", problem, stand_in, _ADVICE)
    return stand_in


def _private_folder() -> Path:
    """A cache holds code, so no other user may be able to write to it."""
    (folder := Path(tempfile.gettempdir(), f"kernels-pdloop-{os.getuid()}")).mkdir(
        0o700, exist_ok=True
    )
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder


def source_digest(folder: Path) -> str:
    """Hash the sources of a set of kernels, and of the constants that are compiled into them."""
    sources = [Path(base.__file__), Path(noise.__file__), *sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
