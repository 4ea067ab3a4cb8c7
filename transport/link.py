"""Messages and calls between two event loops that have inherited a pair of sockets."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import IntEnum
from itertools import count
from struct import Struct
from typing import Any, Self

from transport.codec import Codec

_HEADER = Struct("!BQQ")  # a frame's kind, the number of its call, and its length


class _Kind(IntEnum):
    MESSAGE, CALL, RETURN = range(3)


class Link:
    """A link keeps the order of all that is sent. Sending never blocks, even to a frozen peer."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, codec: Codec
    ) -> None:
        self._reader, self._writer, self._codec = reader, writer, codec
        self._numbers = count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, end: socket.socket, codec: Codec) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end), codec)

    @property
    def unsent_bytes(self) -> int:
        """The size of what waits in this process for the peer to read."""
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    def send(self, message: object) -> None:
        self._write(_Kind.MESSAGE, 0, message)

    async def call(self, question: object, timeout_s: float | None = None) -> Any:
        """Return the peer's answer, or None if the link ends or the time runs out before that."""
        if self._writer.is_closing():
            return None
        number = next(self._numbers)
        self._calls[number] = answer = asyncio.get_running_loop().create_future()
        self._write(_Kind.CALL, number, question)
        try:
            await asyncio.wait([answer], timeout=timeout_s)
        finally:
            del self._calls[number]
        return answer.result() if answer.done() and not answer.cancelled() else None

    async def serve(
        self, handle: Callable[[Any], None], answer: Callable[[Any], Awaitable[object]]
    ) -> None:
        """Pass on the peer's messages and calls, until either end closes the link."""
        try:
            with suppress(EOFError, ConnectionError):
                while not self._writer.is_closing():
                    kind, number, size = _HEADER.unpack(
                        await self._reader.readexactly(_HEADER.size)
                    )
                    message = self._codec.decode(await self._reader.readexactly(size))
                    if kind == _Kind.MESSAGE:
                        handle(message)
                    elif kind == _Kind.CALL:
                        task = asyncio.create_task(self._return(number, answer, message))
                        self._answering.add(task)
                        task.add_done_callback(self._answering.discard)
                    elif waiting := self._calls.get(number):
                        waiting.set_result(message)
        finally:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()
        for pending in (*self._calls.values(), *self._answering):
            pending.cancel()

    async def _return(
        self, number: int, answer: Callable[[Any], Awaitable[object]], question: object
    ) -> None:
        self._write(_Kind.RETURN, number, await answer(question))

    def _write(self, kind: _Kind, number: int, message: object) -> None:
        if not self._writer.is_closing():
            data = self._codec.encode(message)
            self._writer.write(_HEADER.pack(kind, number, len(data)) + data)
