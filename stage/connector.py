"""The interface through which an engine exports and imports prompts. `pd.handoff` implements it.

A *lease* names one hand-off on both sides, and its id is never reused. Both engines list the pages
that it moves in the same order, and the connector knows no more about them than that. It may touch
those that it has been given until exactly one `Received`, `Loaded` or `Released` ends the lease.

A *load* is a hand-off of cached pages, which are asked for by name and have no hidden state.
The last `state_pages` of either hold a recurrent state, which ranks share out in another way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Protocol

from stage.api import PrefillStats, Request


class Cause(StrEnum):
    """The reason why a lease ends early."""

    PROMPT = auto()  # the prompt itself failed or was aborted, so another attempt would too
    LINK = auto()  # the hand-off failed, and another attempt may succeed
    REVOKED = auto()  # its pages were needed elsewhere, which is nobody's fault


@dataclass(frozen=True)
class Requested:
    """A peer wants this prompt computed and exported."""

    lease: str
    peer: str
    request: Request


@dataclass(frozen=True)
class Wanted:
    """A peer wants to load these cached pages, each named by its group and its hash."""

    lease: str
    names: Sequence[tuple[int, bytes]]
    priority: int


@dataclass(frozen=True)
class Loaded:
    """A load has ended, and the pages that its peer had have arrived intact."""

    lease: str
    done: list[bool]  # for each page
    seconds: float


@dataclass(frozen=True)
class Offered:
    """An import's source has pages ready, so the import may now reserve its own."""

    lease: str


@dataclass(frozen=True)
class Received:
    """An import's pages and hidden state have arrived intact."""

    lease: str
    prefill_stats: PrefillStats  # the exporter's


@dataclass(frozen=True)
class Failed:
    """An import or a load will not arrive. Reads may write to its pages until it is `Released`."""

    lease: str
    reason: str
    cause: Cause


@dataclass(frozen=True)
class Released:
    """Nothing reads or writes the lease's pages any more."""

    lease: str


ConnectorEvent = Requested | Wanted | Offered | Received | Loaded | Failed | Released


class Connector(Protocol):
    """No call blocks, and a call about a lease that has ended does nothing."""

    @property
    def quarantined_pages(self) -> int:
        """The pages of abandoned imports that unfinished reads may still write to."""

    @property
    def transferred(self) -> tuple[int, float]:
        """The bytes of pages read so far, and the seconds that those reads took."""

    def poll(self) -> list[ConnectorEvent]:
        """Return the events since the last poll, in order."""

    def open(self, request: Request, num_pages: int, state_pages: int) -> str:
        """Ask an import's source for its prompt, of so many pages, and return the lease."""

    def receive(self, lease: str, pages: Sequence[int | None], row: int) -> None:
        """Say where an import's pages and hidden state go. A page that is None needs no read."""

    def offer(self, lease: str, pages: Sequence[int]) -> None:
        """Say that the device has written the first pages of an export."""

    def commit(self, lease: str, pages: Sequence[int], row: int, stats: PrefillStats) -> None:
        """Say that the device has written all pages of an export, and its hidden state."""

    def load(
        self,
        peer: str,
        names: Sequence[tuple[int, bytes]],
        pages: Sequence[int],
        priority: int,
        state_pages: int,
    ) -> str:
        """Ask a peer for cached pages, to be read into these, and return the lease."""

    def lend(self, lease: str, pages: Sequence[int | None]) -> None:
        """Say where the pages that a peer wants are. One that is None is not cached."""

    def cancel(self, lease: str, reason: str, cause: Cause) -> None:
        """End a lease early. An export's importer is told why."""
