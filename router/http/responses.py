"""HTTP responses. A reply is generated only for as long as its client stays connected."""

import asyncio
from collections.abc import AsyncIterator, Callable

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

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

    def __init__(self, reply: Reply, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._reply = reply
        self._dispatcher = dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            disconnect.cancel()

    async def _send(self, send: Send) -> None:
        reply = self._reply
        with self._dispatcher.run(reply.parsed.generations) as outputs:
            if reply.parsed.stream:
                events = reply.stream(outputs)
                headers, parts = _STREAM_HEADERS, _writes(events, outputs, reply.stream_error)
                # With no worker alive, hold back the status, which may turn out to be 503.
                first = b"" if self._dispatcher.has_workers else await anext(events)
            else:
                headers, parts = _JSON_HEADERS, reply.whole(outputs)
                first = await anext(parts)  # an error before this part gets its own status
                if len(reply.parsed.generations) == 1:  # the first part is the whole body
                    headers = [*headers, (b"content-length", b"%d" % len(first))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for part in parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
            await send({"type": "http.response.body"})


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


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
