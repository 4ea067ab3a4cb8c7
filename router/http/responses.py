"""HTTP responses. A reply is generated only for as long as its client stays connected."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

import msgspec
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.output_queue import OutputQueue
from router.errors import ApiError
from router.protocols.messages.errors import error_body as messages_error_body
from router.protocols.reply import Reply

_FULL_WRITE_BYTES = 2**14
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


def json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def error_response(error: ApiError, path: str) -> Response:
    is_messages = path.startswith("/v1/messages")
    body = msgspec.json.encode(messages_error_body(error) if is_messages else error.body)
    return Response(body, error.status, error.headers, "application/json")


class ReplyResponse(Response):
    """This response runs its request itself, so the request cannot outlive its connection."""

    def __init__(self, reply: Reply, dispatcher: Dispatcher, keep_alive_s: float) -> None:
        super().__init__()
        self._reply, self._dispatcher, self._keep_alive_s = reply, dispatcher, keep_alive_s
        self._has_begun = self._has_written = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_stream = self._reply.parsed.stream
        self._send_body: Send = scope["state"].get("send_body", send)
        sending = asyncio.create_task(self._run(send))
        tasks = sending, asyncio.create_task(wait_for_disconnect(receive))
        # Checking twice in each interval costs less than a timer for each token.
        wait = partial(asyncio.wait, timeout=self._keep_alive_s / 2 if is_stream else None)
        try:
            while not (await wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                await self._break_silence(send)
            if sending.done():
                sending.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _run(self, send: Send) -> None:
        parsed = self._reply.parsed
        with self._dispatcher.run(parsed.generations, is_streamed=parsed.stream) as outputs:
            await (self._stream if parsed.stream else self._send_whole)(outputs, send)
            await send({"type": "http.response.body"})

    async def _send_whole(self, outputs: OutputQueue, send: Send) -> None:
        headers, parts = _JSON_HEADERS, self._reply.whole(outputs)
        first = await anext(parts)  # an error before this part gets its own status
        if len(outputs.generations) == 1:  # the first part is the whole body
            headers = [*headers, (b"content-length", b"%d" % len(first))]
        await self._begin(send, headers)
        await send(_part(first))
        async for part in parts:
            await send(_part(part))

    async def _stream(self, outputs: OutputQueue, send: Send) -> None:
        def on_error(error: ApiError) -> bytes:
            if not self._has_begun:
                raise error
            return self._reply.stream_error(error)

        # With no worker alive, hold back the status, which may turn out to be 503.
        if self._dispatcher.has_workers:
            await self._begin(send, _STREAM_HEADERS)
        async for part in _writes(self._reply.stream(outputs), outputs, on_error):
            if not self._has_begun:
                await self._begin(send, _STREAM_HEADERS)
            self._has_written = True
            await self._send_body(_part(part))

    async def _break_silence(self, send: Send) -> None:
        """Send a comment if nothing was written since the last call, or a proxy would hang up."""
        if not self._has_begun and self._dispatcher.expects_workers:
            await self._begin(send, _STREAM_HEADERS)
        is_due = self._has_begun and not self._has_written
        self._has_written = is_due
        if is_due:
            with suppress(RuntimeError):  # the reply has ended while this waited for the client
                await send(_part(b": keep-alive\n\n"))

    async def _begin(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_begun = self._has_written = True
        await send({"type": "http.response.start", "status": 200, "headers": headers})


def _part(data: bytes) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": True}


async def _writes(
    events: AsyncIterator[bytes], outputs: OutputQueue, on_error: Callable[[ApiError], bytes]
) -> AsyncIterator[bytes]:
    """Yield what to write. Waiting events share a write, so a slow router can catch up."""
    buffer = b""
    try:
        async for event in events:
            buffer += event
            if buffer and (not outputs.unread or len(buffer) > _FULL_WRITE_BYTES):
                yield buffer
                buffer = b""
    except ApiError as error:
        buffer += on_error(error)
    if buffer:
        yield buffer


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
