"""The interfaces through which pages move between the pool and its tiers.

`stage.tiers` implements them. A copy may touch its pages until it has ended.
"""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from stage.cache.page_pool import PageName
from stage.scheduler.sequence import SequenceView

Search = Callable[[Callable[[PageName], bool]], None]  # it is given the test of what a disk has


@dataclass(frozen=True)
class HostCopy:
    is_load: bool
    pages: list[int]
    host_pages: list[int]
    state: tuple[int, int] | None = None  # a state index, and the host's row for that state


@dataclass(frozen=True)
class DiskCopy:
    is_load: bool
    pages: list[int]
    names: list[PageName]
    overwrites: bool = False  # without it, an entry that exists is only marked as used


@dataclass(frozen=True)
class CopyEnded:
    number: int
    done: list[bool]  # for each page
    seconds: float


class Copier(Protocol):
    def start(self, copy: HostCopy | DiskCopy) -> int:
        """Start a copy without waiting for it, and return a number that is never reused."""

    def cancel(self, number: int) -> None:
        """Have a copy end at once, however slow its tier is."""

    def poll(self, wait_for: Collection[int] = ()) -> list[CopyEnded]:
        """Return the copies that have ended since the last poll, once these are among them."""

    def swap(self, copy: HostCopy, sequence: SequenceView, row: int) -> None:
        """Copy the pages and the hidden state of a sequence with nothing in flight, and wait."""


class Disk(Protocol):
    """No call waits for the disk."""

    max_bytes: int
    epoch: int  # of the prefix cache, as it was when the folder was opened

    @property
    def used_bytes(self) -> int: ...

    def look_up(self, search: Search) -> Future[None]:
        """Run a search on another thread."""

    def save_epoch(self, epoch: int) -> None: ...
