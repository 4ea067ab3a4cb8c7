"""Where compiled and tuned kernels are kept between starts."""

import hashlib
import os
from pathlib import Path

from stage.kernels import base, noise


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pdloop")


def source_digest(folder: Path) -> str:
    """Hash the sources of a set of kernels, and of the constants that are compiled into them."""
    sources = [Path(base.__file__), Path(noise.__file__), *sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
