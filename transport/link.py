"""An event loop's end of a pair of sockets. The other end is a `Link` too, or a `Pipe`."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

from transport.codec import Codec
from transport.rpc import PendingCalls, RpcReply, RpcRequest

Answerer = Callable[[Any], Awaitable[RpcReply]]  # takes a request, and returns its reply

_LENGTH_BYTES = 4  # before each message, as a `Pipe` writes them


class Link:
    """A link keeps the order of all that is sent. Sending never blocks, even to a frozen peer."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, codec: Codec
    ) -> None:
        self._reader, self._writer, self._codec = reader, writer, codec
        self._calls = PendingCalls()
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, end: socket.socket, codec: Codec) -> Self:
        reader, writer = await asyncio.open_unix_connection(sock=end)
        return cls(reader, writer, codec)

    @property
    def unsent_bytes(self) -> int:
        """The size of what waits in this process for the peer to read."""
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = self._codec.encode(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def call(self, request: RpcRequest, timeout_s: float | None = None) -> Any:
        """Return the peer's reply, or None if the link ends or the time runs out before that."""
        if self._writer.is_closing():
            return None
        return await self._calls.call(self.send, request, timeout_s)

    async def receive(self) -> object:
        """Return the next message. Raise `EOFError` or `ConnectionError` if the link has ended."""
        size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
        return self._codec.decode(await self._reader.readexactly(size))

    async def serve(self, handle: Callable[[Any], None], answer: Answerer) -> None:
        """Pass on the peer's messages, requests and replies, until either end closes the link."""

        async def reply(request: RpcRequest) -> None:
            self.send((await answer(request)).to(request))

        try:
            with suppress(EOFError, ConnectionError):
                while not self._writer.is_closing():
                    match message := await self.receive():
                        case RpcReply():
                            self._calls.finish(message.call_id, message)
                        case RpcRequest():
                            self._answering.add(task := asyncio.create_task(reply(message)))
                            task.add_done_callback(self._answering.discard)
                        case _:
                            handle(message)
        finally:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()
        self._calls.finish_all()
        for task in self._answering:
            task.cancel()
