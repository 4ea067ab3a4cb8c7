"""The interface through which an engine exports and imports prompts. `pd.handoff` implements it.

A *lease* names one hand-off on both sides, and its id is never reused. From the moment a lease
opens, the connector may touch its request's pages. Exactly one `Received` or `Released` ends that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from stage.api import PrefillStats, Request


@dataclass(frozen=True)
class Requested:
    """A peer wants this prompt computed and exported."""

    lease: str
    request: Request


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
    """An import will not arrive. Reads may write to its pages until it is `Released`."""

    lease: str
    reason: str
    final: bool = False  # the prompt itself failed, so another attempt would too


@dataclass(frozen=True)
class Released:
    """Nothing reads or writes the lease's pages any more."""

    lease: str


ConnectorEvent = Requested | Offered | Received | Failed | Released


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

    def open(self, request: Request) -> str:
        """Ask an import's source for its prompt, and return the lease."""

    def receive(self, lease: str, pages: Sequence[int], cached: int) -> None:
        """Give an import the pages for its prompt, of which the first `cached` need no read."""

    def offer(self, lease: str, pages: Sequence[int], ready: int) -> None:
        """Say that the device has written the first `ready` tokens of an export."""

    def commit(self, lease: str, pages: Sequence[int], prefill_stats: PrefillStats) -> None:
        """Say that the device has written all tokens of an export, and its hidden state."""

    def cancel(self, lease: str, reason: str) -> None:
        """End a lease early. An export's importer learns that its prompt failed, and why."""
