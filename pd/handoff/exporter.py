"""The side of a hand-off that has the pages, and holds them until a peer has read them."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pd.handoff.context import HandoffContext
from pd.handoff.messages import (
    Ack,
    Borrow,
    Cancel,
    Commit,
    Export,
    Fetched,
    Gone,
    Offer,
    Renew,
    Renewed,
)
from stage.api import Phase, PrefillStats
from stage.connector import Cause, Released, Requested, Wanted


@dataclass
class _Export:
    peer: str
    tokens: int
    seal: int
    expires: float
    seal_cell: int | None = None  # once the prompt is committed
    offer: Offer | None = None  # the latest offer sent


class Exporter:
    def __init__(self, context: HandoffContext) -> None:
        self._context = context
        self._leases: dict[str, _Export] = {}  # in the order in which they expire
        self._offered: set[str] = set()  # the leases whose pages a peer may be reading

    @property
    def busy(self) -> bool:
        return bool(self._offered)

    def handle(self, peer: str, message: object) -> None:
        match message:
            case Export(name, request) if name not in self._leases:
                self._open(name, peer, len(request.prompt))
                # Two attempts at one request may overlap here, so the lease serves as request id.
                export = replace(request, id=name, phase=Phase.EXPORT)
                self._context.emit(Requested(name, peer, export))
            case Borrow(name, names, priority) if name not in self._leases:
                self._open(name, peer, tokens=0)
                self._context.emit(Wanted(name, names, priority))
            case Renew(names):
                for name in names:
                    self._renew(peer, name)
                self._context.send(peer, Renewed(tuple(n for n in names if n in self._leases)))
            case Fetched(name, pages) if (lease := self._leases.get(name)) and lease.offer:
                if pages == len(lease.offer.pages) and lease.seal_cell is None:
                    self._offered.discard(name)
            case Ack(name) | Cancel(name) if name in self._leases:
                self._release(name)

    def offer(self, name: str, pages: Sequence[int]) -> None:
        if lease := self._leases.get(name):
            self._send(lease, Offer(name, lease.seal, tuple(pages)))

    def commit(
        self, name: str, pages: Sequence[int | None], row: int | None, stats: PrefillStats
    ) -> None:
        if lease := self._leases.get(name):
            lease.seal_cell = cell = self._context.seals.allocate(lease.seal)
            self._send(
                lease, Commit(name, lease.seal, tuple(pages), lease.tokens, row, cell, stats)
            )

    def lend(self, name: str, pages: Sequence[int | None]) -> None:
        self.commit(name, pages, None, PrefillStats())

    def cancel(self, name: str, reason: str, cause: Cause) -> None:
        if lease := self._leases.get(name):
            self._release(name, is_revoked=cause is Cause.REVOKED)
            self._context.send(lease.peer, Gone(name, reason, cause))

    def remove_peer(self, peer: str) -> None:
        for name in [name for name, lease in self._leases.items() if lease.peer == peer]:
            self._release(name)

    def tick(self) -> None:
        now = self._context.clock()
        while (name := next(iter(self._leases), None)) and self._leases[name].expires <= now:
            self.cancel(name, "the lease expired", Cause.LINK)

    def _open(self, name: str, peer: str, tokens: int) -> None:
        self._leases[name] = _Export(peer, tokens, 1 + secrets.randbits(62), self._deadline())

    def _send(self, lease: _Export, offer: Offer) -> None:
        lease.offer = offer
        self._offered.add(offer.lease)
        self._context.send(lease.peer, offer)

    def _renew(self, peer: str, name: str) -> None:
        if lease := self._leases.pop(name, None):
            lease.expires = self._deadline()
            self._leases[name] = lease
            if lease.offer:  # repeat the offer, since a lost one would leave both sides waiting
                self._context.send(peer, lease.offer)
        else:
            self._context.send(peer, Gone(name, "the lease is unknown"))

    def _deadline(self) -> float:
        return self._context.clock() + self._context.settings.lease_timeout_s

    def _release(self, name: str, is_revoked: bool = False) -> None:
        """Every lease ends here. Clear its seal first, so that no reader trusts reused pages.

        A revoked seal is negated, which tells a reader that is ahead of the `Gone` what happened.
        """
        lease = self._leases.pop(name)
        self._offered.discard(name)
        if lease.seal_cell is not None:
            self._context.seals.free(lease.seal_cell, leaving=-lease.seal if is_revoked else 0)
        self._context.emit(Released(name))
