"""Sending a reply for as long as its client stays."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from router.errors import ApiError
from router.replies import Reply

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class ReplyResponse(Response):
    """The request runs only inside this response, so it cannot outlive its connection."""

    def __init__(self, running: Callable[[], AbstractContextManager[Reply]], stream: bool) -> None:
        super().__init__()
        self._running = running
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._running() as reply:
            if self._stream:
                await _send_events(reply, send)
            else:
                await json_response(await reply.whole())(scope, receive, send)


async def _send_events(reply: Reply, send: Send) -> None:
    async def event(data: bytes, more: bool = True) -> None:
        await send(
            {"type": "http.response.body", "body": b"data: %s\n\n" % data, "more_body": more}
        )

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for chunk in reply.chunks():
            await event(msgspec.json.encode(chunk))
    except ApiError as error:
        await event(msgspec.json.encode(error.body), more=False)
    else:
        await event(b"[DONE]", more=False)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
