"""The engine's `Connector`: both state machines, on the transfer thread, over ZeroMQ and NIXL."""

import logging
import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from pd.handoff.context import HandoffContext
from pd.handoff.exporter import Exporter
from pd.handoff.importer import Importer
from pd.handoff.messages import CODEC
from pd.handoff.settings import HandoffSettings
from stage.api import PrefillStats, Request, SetupError
from stage.connector import ConnectorEvent
from transport.channel import Channel
from transport.codec import Unreadable
from transport.keys import CurveKeys
from transport.mailbox import Mailbox
from transport.memory import PeerInfo, Region
from transport.reader import NixlReader, RegistrationError
from transport.thread import TransferThread

log = logging.getLogger(__name__)


class NixlConnector:
    """Called from the engine's thread. It only passes calls on, and events back."""

    def __init__(
        self,
        name: str,
        address: str,
        buffers: Mapping[str, Any],
        settings: HandoffSettings,
        keys: CurveKeys | None = None,
    ) -> None:
        self.events: Mailbox[ConnectorEvent] = Mailbox()
        self._side = _TransferSide(name, address, buffers, settings, keys, self.events)
        self.peer_info = PeerInfo(self._side.address, self._side.reader.agent_info)
        self._max_stuck_pages = settings.max_quarantine * len(buffers["pages"])
        self._leases = (f"{name}/{number}" for number in count())
        self.thread = TransferThread(self._side.channels, self._side.reader.poll, self._side)
        self.thread.start()

    @property
    def fatal_error(self) -> str | None:
        """Why this worker should be replaced, if it should."""
        if not self.thread.is_alive():
            return "its transfer thread has died"
        if (stuck := self._side.importer.stuck_pages) > self._max_stuck_pages:
            return f"{stuck} of its pages are quarantined behind reads that do not end"
        return None

    @property
    def quarantined_pages(self) -> int:
        return self._side.importer.quarantined_pages

    @property
    def transferred(self) -> tuple[int, float]:
        return self._side.reader.totals["pages"]

    def add_peer(self, peer: str, peer_info: PeerInfo) -> None:
        self.thread.call(self._side.add_peer, peer, peer_info)

    def remove_peer(self, peer: str) -> None:
        self.thread.call(self._side.remove_peer, peer)

    def poll(self) -> list[ConnectorEvent]:
        return self.events.take_all()

    def open(self, request: Request) -> str:
        lease = next(self._leases)
        self.thread.call(self._side.importer.open, lease, request)
        return lease

    def receive(self, lease: str, pages: Sequence[int], cached: int) -> None:
        self.thread.call(self._side.importer.receive, lease, tuple(pages), cached)

    def offer(self, lease: str, pages: Sequence[int], ready: int) -> None:
        self.thread.call(self._side.exporter.offer, lease, tuple(pages), ready)

    def commit(self, lease: str, pages: Sequence[int], prefill_stats: PrefillStats) -> None:
        self.thread.call(self._side.exporter.commit, lease, tuple(pages), prefill_stats)

    def cancel(self, lease: str, reason: str) -> None:
        self.thread.call(self._side.cancel, lease, reason)


class _TransferSide:
    """Everything that the transfer thread owns."""

    def __init__(
        self,
        name: str,
        address: str,
        buffers: Mapping[str, Any],
        settings: HandoffSettings,
        keys: CurveKeys | None,
        events: Mailbox[ConnectorEvent],
    ) -> None:
        seals = np.zeros(len(buffers["rows"]), np.int64)
        regions = {
            region: Region(
                buffer.data_ptr(),
                buffer[0].nbytes,
                len(buffer),
                "VRAM" if buffer.is_cuda else "DRAM",
            )
            for region, buffer in buffers.items()
        }
        regions["seals"] = Region(seals.ctypes.data, seals.itemsize, len(seals))
        try:
            self.reader = NixlReader(name, regions)
        except RegistrationError as error:
            raise SetupError(
                f"{error}; for a GPU, UCX needs libcuda.so.1 and libnvidia-ml.so.1, "
                "and UCX_TLS must not leave out cuda"
            ) from None
        self._exports, self._imports = self.channels = [
            Channel(name, CODEC, keys) for _ in range(2)
        ]
        self.address = self._exports.bind(address)
        self.exporter = Exporter(
            HandoffContext(settings, self._exports.send, events.put, time.monotonic, seals)
        )
        self.importer = Importer(
            HandoffContext(settings, self._imports.send, events.put, time.monotonic, seals),
            self.reader.read,
        )

    @property
    def busy(self) -> bool:
        return self.exporter.busy or self.importer.busy

    def add_peer(self, peer: str, peer_info: PeerInfo) -> None:
        self._imports.connect(peer, peer_info.address)
        self.reader.add_peer(peer, peer_info.agent_info)

    def remove_peer(self, peer: str) -> None:
        self.exporter.remove_peer(peer)
        self.importer.remove_peer(peer)
        self._imports.disconnect(peer)
        self.reader.remove_peer(peer)

    def cancel(self, lease: str, reason: str) -> None:
        self.exporter.cancel(lease, reason)
        self.importer.cancel(lease)

    def handle(self, peer: str, message: object) -> None:
        if isinstance(message, Unreadable):
            log.warning("%s sent %s", peer, message.reason)
        self.exporter.handle(peer, message)
        self.importer.handle(message)

    def tick(self) -> None:
        self.exporter.tick()
        self.importer.tick()
