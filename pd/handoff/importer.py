"""The side of a hand-off that reads pages, and then the seal that proves them intact."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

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
from stage.api import Request
from stage.connector import Cause, Failed, Loaded, Offered, Received, Released
from transport.memory import Read

StartRead = Callable[[str, str, Sequence[int], Sequence[int]], Read]  # peer, region, src, dst

_RENEWALS_PER_TIMEOUT = 4


class _State(Enum):
    READING_PAGES = auto()  # full pages, as they are offered
    READING_TAIL = auto()  # the last pages and the hidden state
    READING_SEAL = auto()  # a number that the exporter clears before it frees the pages
    ABANDONED = auto()  # the pages stay quarantined until the last read has ended


@dataclass
class _Import:
    lease: str
    peer: str
    tokens: int
    num_pages: int
    state_pages: int  # the last of those
    confirmed_at: float  # when the peer was last known to keep the lease
    state: _State = _State.READING_PAGES
    offer: Offer | None = None  # the offer with the most pages so far
    pages: Sequence[int | None] = ()  # the local pages, once the engine has reserved them
    row: int = 0
    loading_since: float | None = None  # if it is a load, whose pages are reserved from the start
    seal_cell: int | None = None  # into which the seal is read
    num_requested_pages: int = 0  # the leading pages whose read has started, if they need one
    reads: list[tuple[Read, float]] = field(default_factory=list)  # unfinished, with deadlines

    @property
    def num_targets(self) -> int:
        return len(self.pages) - self.pages.count(None)


class Importer:
    def __init__(self, context: HandoffContext, start_read: StartRead) -> None:
        self._context = context
        self._start_read = start_read
        self._imports: dict[str, _Import] = {}
        self._reading: dict[str, _Import] = {}  # the imports with unfinished reads
        self._next_renewal = 0.0
        self.quarantined_pages = 0
        self.stuck_pages = 0  # the quarantined pages whose reads are past their deadline

    @property
    def busy(self) -> bool:
        return bool(self._reading)

    def open(self, lease: str, request: Request, num_pages: int, state_pages: int = 0) -> None:
        peer = request.source
        assert peer is not None
        now, tokens = self._context.clock(), len(request.prompt)
        self._imports[lease] = _Import(lease, peer, tokens, num_pages, state_pages, now)
        self._context.send(
            peer, Export(lease, replace(request, outputs=(), depths=(), grammar=None))
        )

    def load(
        self,
        lease: str,
        peer: str,
        names: Sequence[tuple[int, bytes]],
        pages: Sequence[int],
        priority: int,
        state_pages: int = 0,
    ) -> None:
        now = self._context.clock()
        self._imports[lease] = _Import(
            lease, peer, 0, len(pages), state_pages, now, pages=pages, loading_since=now
        )
        self._context.send(peer, Borrow(lease, tuple(names), priority))

    def receive(self, lease: str, pages: Sequence[int | None], row: int) -> None:
        if entry := self._active(lease):
            entry.pages, entry.row = pages, row
            self._advance(entry)

    def cancel(self, lease: str) -> None:
        if entry := self._active(lease):
            self._abandon(entry)

    def handle(self, message: object) -> None:
        match message:
            case Offer() if entry := self._active(message.lease):
                self._handle_offer(entry, message)
            case Renewed(leases):
                for renewed in filter(None, map(self._active, leases)):
                    renewed.confirmed_at = self._context.clock()
            case Gone(cause=Cause.LINK) if entry := self._active(message.lease):
                self._fail(entry, f"{entry.peer} ended the hand-off: {message.reason}")
            case Gone() if entry := self._active(message.lease):
                self._fail(entry, message.reason, message.cause)

    def remove_peer(self, peer: str) -> None:
        for entry in list(self._imports.values()):
            if entry.peer == peer:
                self._fail(entry, f"{peer} is down")

    def tick(self) -> None:
        now = self._context.clock()
        self.stuck_pages = sum(self._poll(entry, now) for entry in list(self._reading.values()))
        abandoned = (entry for entry in self._reading.values() if entry.state is _State.ABANDONED)
        self.quarantined_pages = sum(entry.num_targets for entry in abandoned)
        if now >= self._next_renewal:
            self._renew(now)

    def _active(self, lease: str) -> _Import | None:
        entry = self._imports.get(lease)
        return entry if entry and entry.state is not _State.ABANDONED else None

    def _handle_offer(self, entry: _Import, offer: Offer) -> None:
        last, pages = entry.offer, len(offer.pages)
        if isinstance(offer, Commit):
            tokens, is_expected = offer.tokens, pages == entry.num_pages
        else:
            tokens, is_expected = entry.tokens, pages < entry.num_pages
        if tokens != entry.tokens or not is_expected:
            counts = f"{tokens} tokens in {pages} pages"
            self._fail(entry, f"{entry.peer} offered {counts} for a prompt of {entry.tokens}")
        elif last is None and entry.loading_since is None:
            entry.offer = offer
            self._context.emit(Offered(entry.lease))
        elif last and offer.seal != last.seal:
            self._fail(entry, f"{entry.peer} changed the seal during the hand-off")
        elif last is None or pages > len(last.pages):
            entry.offer = offer
            self._advance(entry)

    def _advance(self, entry: _Import) -> None:
        """Take the next step that the offers and the finished reads allow."""
        offer, seals = entry.offer, self._context.seals
        if offer is None or not entry.pages:
            return
        match entry.state, offer:
            case _State.READING_PAGES, Commit(row=row):
                self._read_pages(entry, offer.pages)
                if row is not None:
                    self._read(entry, "rows", [row], [entry.row])
                entry.state = _State.READING_TAIL
            case _State.READING_PAGES, _:
                self._read_pages(entry, offer.pages)
                if not entry.reads:
                    self._context.send(entry.peer, Fetched(entry.lease, len(offer.pages)))
            case _State.READING_TAIL, Commit(seal_cell=cell) if not entry.reads:
                # The seal is read last: if it is intact now, it was intact during every read.
                entry.seal_cell, entry.state = seals.allocate(), _State.READING_SEAL
                self._read(entry, "seals", [cell], [entry.seal_cell])
            case _State.READING_SEAL, Commit() as commit if not entry.reads:
                self._check_seal(entry, commit, int(seals.cells[entry.seal_cell]))

    def _read_pages(self, entry: _Import, remote: Sequence[int | None]) -> None:
        """Read in the order of the local pages, so that neighbours move as one descriptor."""
        start, entry.num_requested_pages = entry.num_requested_pages, len(remote)
        border = max(start, entry.num_pages - entry.state_pages)
        for region, part in ("pages", slice(start, border)), ("states", slice(border, None)):
            pairs = zip(entry.pages[part], remote[part], strict=False)
            if wanted := sorted((a, b) for a, b in pairs if a is not None and b is not None):
                targets, sources = zip(*wanted, strict=True)
                self._read(entry, region, sources, targets)

    def _read(self, entry: _Import, region: str, src: Sequence[int], dst: Sequence[int]) -> None:
        read = self._start_read(entry.peer, region, src, dst)
        entry.reads.append((read, self._context.clock() + self._context.settings.read_timeout_s))
        self._reading[entry.lease] = entry

    def _poll(self, entry: _Import, now: float) -> int:
        """Act on the reads that have ended or are overdue. Return how many pages are stuck."""
        errors = [read.error for read, _ in entry.reads if read.error]
        entry.reads = [(read, deadline) for read, deadline in entry.reads if not read.done]
        if not entry.reads:
            del self._reading[entry.lease]
        overdue = any(deadline <= now for _, deadline in entry.reads)
        if entry.state is _State.ABANDONED:
            self._release_if_reads_done(entry)
        elif errors or overdue:
            cause = f"failed: {errors[0]}" if errors else "timed out"
            self._fail(entry, f"a read from {entry.peer} {cause}")
        else:
            self._advance(entry)
        return entry.num_targets if overdue else 0

    def _check_seal(self, entry: _Import, commit: Commit, seal: int) -> None:
        if seal != commit.seal:
            cause = Cause.REVOKED if seal == -commit.seal else Cause.LINK
            self._fail(entry, f"{entry.peer} let go of the pages before they were read", cause)
            return
        self._forget(entry)
        self._context.send(entry.peer, Ack(entry.lease))
        if entry.loading_since is None:
            self._context.emit(Received(entry.lease, commit.prefill_stats))
        else:
            done = [page is not None for page in commit.pages]
            self._context.emit(
                Loaded(entry.lease, done, self._context.clock() - entry.loading_since)
            )

    def _fail(self, entry: _Import, reason: str, cause: Cause = Cause.LINK) -> None:
        if entry.state is not _State.ABANDONED:
            self._context.emit(Failed(entry.lease, reason, cause))
            self._abandon(entry)

    def _abandon(self, entry: _Import) -> None:
        entry.state = _State.ABANDONED
        self._context.send(entry.peer, Cancel(entry.lease))
        self._release_if_reads_done(entry)

    def _release_if_reads_done(self, entry: _Import) -> None:
        if not entry.reads:
            self._forget(entry)
            self._context.emit(Released(entry.lease))

    def _forget(self, entry: _Import) -> None:
        del self._imports[entry.lease]
        if entry.seal_cell is not None:
            self._context.seals.free(entry.seal_cell)

    def _renew(self, now: float) -> None:
        wanted, timeout_s = defaultdict(list), self._context.settings.lease_timeout_s
        self._next_renewal = now + timeout_s / _RENEWALS_PER_TIMEOUT
        for entry in list(self._imports.values()):
            if now - entry.confirmed_at > timeout_s:
                self._fail(entry, f"{entry.peer} has not answered for {timeout_s:g} s")
            if entry.state is not _State.ABANDONED:
                wanted[entry.peer].append(entry.lease)
        for peer, leases in wanted.items():
            self._context.send(peer, Renew(tuple(leases)))
