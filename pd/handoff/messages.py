"""What two workers say about a lease, on one ordered channel."""

from dataclasses import dataclass

from stage.api import PrefillStats, Request
from transport.codec import Codec

# From the importer.


@dataclass(frozen=True)
class Export:
    lease: str
    request: Request


@dataclass(frozen=True)
class Renew:
    leases: tuple[str, ...]


@dataclass(frozen=True)
class Fetched:
    """All that an offer of `ready` tokens allows is read, so the exporter need not poll for it."""

    lease: str
    ready: int


@dataclass(frozen=True)
class Ack:
    lease: str


@dataclass(frozen=True)
class Cancel:
    lease: str


# From the exporter.


@dataclass(frozen=True)
class Offer:
    """The first `ready` tokens are in `pages`. Offers are cumulative, so a repeat does no harm."""

    lease: str
    seal: int
    pages: tuple[int, ...]
    ready: int


@dataclass(frozen=True)
class Commit(Offer):
    """The last offer. The hidden state and the seal are in `row`."""

    row: int
    prefill_stats: PrefillStats


@dataclass(frozen=True)
class Renewed:
    """Without it, a prompt that waits its turn would look the same as a dead link."""

    leases: tuple[str, ...]


@dataclass(frozen=True)
class Gone:
    lease: str
    reason: str
    final: bool = False  # the prompt itself failed, and not its lease


CODEC = Codec(4, Export, Renew, Fetched, Ack, Cancel, Offer, Commit, Renewed, Gone)
