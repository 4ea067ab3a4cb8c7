"""The messages that two workers exchange about a lease, on one ordered channel."""

from dataclasses import dataclass

from stage.api import PrefillStats, Request
from stage.connector import Cause
from transport.codec import Codec

# The importer sends these messages.


@dataclass(frozen=True)
class Export:
    lease: str
    request: Request


@dataclass(frozen=True)
class Borrow:
    """The importer asks for cached pages by their groups and hashes. The answer comes at once."""

    lease: str
    names: tuple[tuple[int, bytes], ...]
    priority: int


@dataclass(frozen=True)
class Renew:
    leases: tuple[str, ...]


@dataclass(frozen=True)
class Fetched:
    """The importer has read the offer of `pages` pages, so the exporter may stop polling fast."""

    lease: str
    pages: int


@dataclass(frozen=True)
class Ack:
    lease: str


@dataclass(frozen=True)
class Cancel:
    lease: str


# The exporter sends these messages.


@dataclass(frozen=True)
class Offer:
    """These pages are ready. Offers are cumulative, so a repeat does no harm."""

    lease: str
    seal: int
    pages: tuple[int | None, ...]  # a page of a load is None if the exporter lacks it


@dataclass(frozen=True)
class Commit(Offer):
    """A commit is the last offer. It says where the hidden state and the seal are."""

    tokens: int
    row: int | None  # a load has no hidden state, and counts no tokens
    seal_cell: int
    prefill_stats: PrefillStats


@dataclass(frozen=True)
class Renewed:
    """The exporter still holds these leases. This tells a queued prompt from a dead link."""

    leases: tuple[str, ...]


@dataclass(frozen=True)
class Gone:
    lease: str
    reason: str
    cause: Cause = Cause.LINK


def rank_name(worker: str, rank: int) -> str:
    """Return the name of one of a worker's processes. Each sends heartbeats and fatal errors."""
    return f"{worker}@{rank}" if rank else worker


CODEC = Codec(13, Export, Borrow, Renew, Fetched, Ack, Cancel, Offer, Commit, Renewed, Gone)
