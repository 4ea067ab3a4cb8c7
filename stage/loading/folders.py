"""Turns what a user calls a model or an adapter, a path or a hub id, into a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stage.api import SetupError

if TYPE_CHECKING:
    from stage.loading.hub import HubModel


def is_local(name: str) -> bool:
    try:
        return name.startswith(("/", ".", "~")) or Path(name).exists()
    except OSError as error:
        raise SetupError(f"{name:.200} cannot be opened ({error.strerror})") from None


def find_folder(
    name: str, revision: str | None, files: Sequence[str]
) -> "tuple[Path, HubModel | None]":
    """Return the folder. If that is the hub's, fetch those of these files that it has."""
    if not is_local(name):
        from stage.loading.hub import HubModel  # a local model must not need that package

        return (hub := HubModel(name, revision)).fetch(revision, files), hub
    try:
        (folder := Path(name).expanduser().resolve()).exists()
    except (OSError, ValueError, RuntimeError) as error:
        raise SetupError(f"{name!r:.200} cannot be opened ({error!s:.100})") from None
    return folder, None
