"""Ordered messages between named peers, over ZeroMQ."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, cast

import zmq

from transport.codec import Codec
from transport.keys import CurveKeys

MessageHandler = Callable[[str, object], None]

_MAX_DELIVERY_S = 0.1  # so that a flood of messages leaves the event loop its other work
# An idle socket learns within seconds that its peer has closed, and tolerates a minute of silence.
_KEEP_ALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 2,
    zmq.TCP_KEEPALIVE_INTVL: 2,
    zmq.TCP_KEEPALIVE_CNT: 30,
}


class Channel:
    """A channel is one thread's socket, which either binds an address or connects to peers.

    Sending never blocks. Messages queue without limit for a slow peer, and those for a peer that
    is unknown or gone are dropped.
    """

    def __init__(self, name: str, codec: Codec, keys: CurveKeys | None = None) -> None:
        self._codec, self._keys = codec, keys
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self.socket.set(zmq.ROUTING_ID, name.encode())
        self.socket.set(zmq.ROUTER_HANDOVER, 1)  # a peer may be back before its old link has ended
        for limit in (zmq.SNDHWM, zmq.RCVHWM, zmq.LINGER):
            self.socket.set(limit, 0)
        for option, value in _KEEP_ALIVE.items():
            self.socket.set(option, value)
        self._addresses: dict[str, str] = {}
        self._file: Path | None = None  # of the address that it has bound, if that is `ipc://`

    def bind(self, address: str) -> str:
        """Bind the address and return it, with the port filled in if that was `*`."""
        if self._keys:
            self._keys.configure_server(self.socket)
        self.socket.bind(address)
        self._file = Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None
        return cast(bytes, self.socket.get(zmq.LAST_ENDPOINT)).decode()

    def restore_address(self) -> None:
        """Bind again if a cleaner of temporary files has removed the socket. Connections last."""
        if self._file and not self._file.is_socket():
            (folder := self._file.parent).mkdir(0o700, parents=True, exist_ok=True)
            if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
                raise PermissionError(f"the folder of sockets {folder} is no longer private")
            try:
                self.socket.bind(f"ipc://{self._file}")
            except zmq.ZMQError as error:
                raise OSError(f"cannot make the socket {self._file} ({error})") from None

    def never_reconnect(self) -> Callable[[], list[str]]:
        """Keep later connections from reconnecting, which would hide that messages were lost.

        Return a function that lists the peers whose connections have broken since its last call.
        Any one thread may call it.
        """
        self.socket.set(zmq.RECONNECT_IVL, -1)
        monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)

        def broken() -> list[str]:
            ends = set()
            while monitor.poll(0):
                ends.add(monitor.recv_multipart()[1].decode())
            if not ends:
                return []
            return [peer for peer, address in self._addresses.items() if address in ends]

        return broken

    def connect(self, peer: str, address: str) -> None:
        if self._keys:
            self._keys.configure_client(self.socket)
        self.socket.set(zmq.CONNECT_ROUTING_ID, peer.encode())
        self.socket.connect(address)
        self._addresses[peer] = address

    def disconnect(self, peer: str) -> None:
        if address := self._addresses.pop(peer, None):
            with suppress(zmq.ZMQError):  # it has broken, and was never to reconnect
                self.socket.disconnect(address)

    def send(self, peer: str, message: object) -> None:
        self.socket.send_multipart([peer.encode(), self._codec.encode(message)])

    def receive(self) -> Iterator[tuple[str, object]]:
        """Yield every (peer, message) that has arrived, without waiting."""
        # `recv_multipart` reads socket options, which in pyzmq costs more than all the rest.
        while True:
            try:
                peer = self.socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            while (frame := self.socket.recv(copy=False)).more:
                pass
            yield peer.decode(errors="replace"), self._codec.decode(frame.bytes)

    def close(self) -> None:
        self.socket.close()


class AsyncChannel(Channel):
    """An async channel calls `handle(peer, message)` from the running event loop."""

    def __init__(
        self, name: str, codec: Codec, handle: MessageHandler, keys: CurveKeys | None = None
    ) -> None:
        super().__init__(name, codec, keys)
        self._handle, self._is_due = handle, False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.socket.fileno(), self._deliver)

    def send(self, peer: str, message: object) -> None:
        super().send(peer, message)
        self._deliver_soon()  # a send can consume the edge-triggered read event

    def disconnect(self, peer: str) -> None:
        super().disconnect(peer)
        self._deliver_soon()

    def restore_address(self) -> None:
        super().restore_address()
        self._deliver_soon()

    def close(self) -> None:
        self._loop.remove_reader(self.socket.fileno())
        super().close()

    def _deliver_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False
        if not self.socket.closed:
            deadline = time.monotonic() + _MAX_DELIVERY_S
            for peer, message in self.receive():
                self._handle(peer, message)
                if time.monotonic() > deadline:
                    self._deliver_soon()
                    return


class Waitable(Protocol):
    def fileno(self) -> int: ...


def wait(sources: Iterable[Channel | Waitable], seconds: float) -> None:
    """Sleep until one of the sources has something, or for `seconds`."""
    polled: list[Any] = [
        each.socket if isinstance(each, Channel) else each.fileno() for each in sources
    ]
    zmq.zmq_poll([(each, zmq.POLLIN) for each in polled], round(seconds * 1000))
