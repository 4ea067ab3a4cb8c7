"""Checks of what the user gives. Messages name the flag, whether or not a script is the caller."""

import math
from pathlib import Path

from stage.api import SetupError


def at_least(least: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not least <= value < math.inf:
            raise SetupError(f"{flag(name)} must be {least} or more, not {value}")


def positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise SetupError(f"{flag(name)} must be a number above 0, not {value}")


def given(**values: object) -> list[str]:
    """The flags that were set."""
    return [flag(name) for name, value in values.items() if value is not None]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def writable(path: Path) -> None:
    """Leaves the file as it was, or absent."""
    try:
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
