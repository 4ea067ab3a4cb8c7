"""The engine's KV connector, which runs the exporter and the importer over ZeroMQ and NIXL."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

from pd.handoff.context import HandoffContext
from pd.handoff.exporter import Exporter
from pd.handoff.group_reader import GroupReader
from pd.handoff.importer import Importer
from pd.handoff.messages import CODEC
from pd.handoff.seals import SEALS_PER_PAGE, SealAllocator
from pd.handoff.settings import HandoffSettings
from stage.api import PrefillStats, Request
from stage.connector import Cause, ConnectorEvent, Released
from transport.channel import Channel
from transport.codec import Unreadable
from transport.keys import CurveKeys
from transport.mailbox import Mailbox
from transport.memory import PeerInfo
from transport.thread import TransferThread

log = logging.getLogger(__name__)

_ADDRESS_CHECK_S = 1


class NixlConnector:
    """The connector forwards the engine's calls to the transfer thread, and returns its events."""

    def __init__(
        self,
        name: str,
        address: str,
        reader: GroupReader,
        settings: HandoffSettings,
        keys: CurveKeys | None = None,
    ) -> None:
        self.events: Mailbox[ConnectorEvent] = Mailbox()
        handler = _TransferHandler(name, address, reader, settings, keys, self.events)
        self._handler = handler
        self.peer_info = PeerInfo(handler.address, reader.agents)
        self._max_stuck_pages = settings.max_quarantine * len(reader.seals) / SEALS_PER_PAGE
        self._lease_ids = (f"{name}/{number}" for number in count())
        self.thread = TransferThread(handler, [*handler.channels, *reader.pipes], reader.attach)
        self.thread.start()

    @property
    def fatal_error(self) -> str | None:
        """The reason why this worker must be replaced, or None while it is healthy."""
        if not self.thread.is_alive():
            return "its transfer thread has died"
        if (stuck := self._handler.importer.stuck_pages) > self._max_stuck_pages:
            return f"{stuck} of its pages are quarantined behind reads that do not end"
        return None

    @property
    def quarantined_pages(self) -> int:
        return self._handler.importer.quarantined_pages

    @property
    def transferred(self) -> tuple[int, float]:
        return self._handler.reader.transferred

    def add_peer(self, peer: str, peer_info: PeerInfo) -> None:
        self.thread.call(self._handler.add_peer, peer, peer_info)

    def remove_peer(self, peer: str) -> None:
        self.thread.call(self._handler.remove_peer, peer)

    def poll(self) -> list[ConnectorEvent]:
        return self.events.take_all()

    def open(self, request: Request, num_pages: int, state_pages: int) -> str:
        lease = next(self._lease_ids)
        self.thread.call(self._handler.importer.open, lease, request, num_pages, state_pages)
        return lease

    def receive(self, lease: str, pages: Sequence[int | None], row: int) -> None:
        self.thread.call(self._handler.importer.receive, lease, tuple(pages), row)

    def offer(self, lease: str, pages: Sequence[int]) -> None:
        self.thread.call(self._handler.exporter.offer, lease, tuple(pages))

    def commit(self, lease: str, pages: Sequence[int], row: int, stats: PrefillStats) -> None:
        self.thread.call(self._handler.exporter.commit, lease, tuple(pages), row, stats)

    def load(
        self,
        peer: str,
        names: Sequence[tuple[int, bytes]],
        pages: Sequence[int],
        priority: int,
        state_pages: int,
    ) -> str:
        lease = next(self._lease_ids)
        names, pages = tuple(names), tuple(pages)
        self.thread.call(self._handler.load, lease, peer, names, pages, priority, state_pages)
        return lease

    def lend(self, lease: str, pages: Sequence[int | None]) -> None:
        self.thread.call(self._handler.exporter.lend, lease, tuple(pages))

    def cancel(self, lease: str, reason: str, cause: Cause) -> None:
        self.thread.call(self._handler.cancel, lease, reason, cause)


class _TransferHandler:
    """The handler holds all that the transfer thread owns: channels, reader and state machines."""

    def __init__(
        self,
        name: str,
        address: str,
        reader: GroupReader,
        settings: HandoffSettings,
        keys: CurveKeys | None,
        events: Mailbox[ConnectorEvent],
    ) -> None:
        self.reader, seals = reader, SealAllocator(reader.seals)
        self._exports, self._imports = Channel(name, CODEC, keys), Channel(name, CODEC, keys)
        self.channels = [self._exports, self._imports]
        self.address = self._exports.bind(address)
        self._next_address_check, self._peers, self._events = 0.0, set[str](), events
        context = HandoffContext(settings, self._exports.send, events.put, time.monotonic, seals)
        self.exporter = Exporter(context)
        self.importer = Importer(replace(context, send=self._imports.send), self.reader.read)

    @property
    def busy(self) -> bool:
        return self.exporter.busy or self.importer.busy

    def add_peer(self, peer: str, peer_info: PeerInfo) -> None:
        self._peers.add(peer)
        self._imports.connect(peer, peer_info.address)
        self.reader.add_peer(peer, peer_info.agents)

    def remove_peer(self, peer: str) -> None:
        self._peers.discard(peer)
        self.exporter.remove_peer(peer)
        self.importer.remove_peer(peer)
        self._imports.disconnect(peer)
        self.reader.remove_peer(peer)

    def load(
        self,
        lease: str,
        peer: str,
        names: Sequence[tuple[int, bytes]],
        pages: Sequence[int],
        priority: int,
        state_pages: int,
    ) -> None:
        """A load from a peer that is down ends at once, so that its request computes instead."""
        if peer in self._peers:
            self.importer.load(lease, peer, names, pages, priority, state_pages)
        else:
            self._events.put(Released(lease))

    def cancel(self, lease: str, reason: str, cause: Cause) -> None:
        self.exporter.cancel(lease, reason, cause)
        self.importer.cancel(lease)

    def poll(self) -> None:
        for channel in self.channels:
            for peer, message in channel.receive():
                if isinstance(message, Unreadable):
                    log.warning("%s sent %s", peer, message.reason)
                self.exporter.handle(peer, message)
                self.importer.handle(message)
        self.reader.poll()
        self.exporter.tick()
        self.importer.tick()
        self.reader.set_exporting(self.exporter.busy)
        if (now := time.monotonic()) > self._next_address_check:
            self._next_address_check = now + _ADDRESS_CHECK_S
            with suppress(OSError):  # the supervisor reports it when it starts a worker
                self._exports.restore_address()
