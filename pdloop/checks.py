"""Checks of arguments and files. Messages name the flag, even if a script is the caller."""

import math
from pathlib import Path

import msgspec

from stage.api import SetupError

_IMAGES = ".png", ".svg", ".pdf"


def at_least(minimum: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not minimum <= value < math.inf:
            raise SetupError(f"{flag(name)} must be {minimum} or more, not {value}")


def positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise SetupError(f"{flag(name)} must be a number above 0, not {value}")


def flags_given(**values: object) -> list[str]:
    return [flag(name) for name, value in values.items() if value is not None]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def writable(path: Path) -> None:
    """Check that the file can be written, without creating or changing it."""
    try:
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def image(path: Path) -> None:
    if path.suffix.lower() not in _IMAGES:
        raise SetupError(f"the plot's name must end in one of {', '.join(_IMAGES)}, not {path}")
    writable(path)


def save(result: msgspec.Struct, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.encode(result) + b"\n")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
