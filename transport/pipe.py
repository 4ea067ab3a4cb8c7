"""A blocking end of a pair of sockets. Each message follows its length, as on a `Link`."""

import socket
from collections.abc import Iterator
from multiprocessing.connection import Connection

from transport.codec import Codec


def create_pipe() -> tuple[int, int]:
    """Return the file descriptors of the two ends, which the caller must close."""
    first, second = socket.socketpair()
    return first.detach(), second.detach()


class Pipe:
    """A pipe is one thread's end. Unlike a `Channel`, it blocks while its peer is far behind."""

    def __init__(self, descriptor: int, codec: Codec) -> None:
        self._connection, self._codec = Connection(descriptor), codec

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: object) -> None:
        self._connection.send_bytes(self._codec.encode(message))

    def receive(self, wait_s: float | None = 0) -> Iterator[object]:
        """Wait `wait_s` for a message, or for ever if None, and yield all that have arrived."""
        while self._connection.poll(wait_s):
            wait_s = 0
            yield self._codec.decode(self._connection.recv_bytes())
