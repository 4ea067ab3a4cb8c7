"""Reading bodies in bounded memory, however many arrive at once."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from fastapi import Request

from router.errors import ApiError, overloaded
from router.settings import RouterSettings
from router.usage import Resource, Usage

_SMALL_BYTES = 2**15
_LARGE_BYTES = 2**18
_MAX_PARSING = 2  # large bodies, since a parsed one takes several times its size in memory


class BodyReader:
    def __init__(self, settings: RouterSettings, usage: Usage) -> None:
        self._settings, self._usage = settings, usage
        self._large_permits = asyncio.Semaphore(_MAX_PARSING)
        # These leave some of the event loop's threads free for small bodies.
        self._medium_permits = asyncio.Semaphore(min(max(2, (os.cpu_count() or 1) // 2), 16))

    @asynccontextmanager
    async def read(self, http: Request) -> AsyncIterator[bytearray]:
        """Yield the body. Only then does it hold a permit, so one that stalls holds none."""
        if (encoding := http.headers.get("content-encoding", "").lower()) not in ("", "identity"):
            message = f"the Content-Encoding {encoding[:40]!r} is not supported; send plain JSON"
            raise ApiError(415, message, headers={"Accept-Encoding": "identity"})
        self._check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            await self._receive(http, body)
            permits = self._large_permits if len(body) > _LARGE_BYTES else self._medium_permits
            async with permits if len(body) > _SMALL_BYTES else nullcontext():
                yield body
        finally:
            self._usage.add(Resource.UPLOAD_BYTES, -len(body))
            body.clear()  # an error's traceback would keep it alive

    async def _receive(self, http: Request, body: bytearray) -> None:
        seconds = self._settings.upload_timeout_s
        limit = max(self._settings.max_upload_bytes, self._settings.max_body_bytes)
        try:
            async with asyncio.timeout(seconds):
                async for part in http.stream():
                    body += part
                    self._usage.add(Resource.UPLOAD_BYTES, len(part))
                    self._check_size(len(body))
                    if (
                        len(body) > _LARGE_BYTES
                        and self._usage.total(Resource.UPLOAD_BYTES) > limit
                    ):
                        raise overloaded(
                            f"the bodies being read are over the limit of {limit} bytes"
                        )
        except TimeoutError:
            message = f"the body did not arrive within {seconds:g} s"
            raise ApiError(408, message, headers={"Connection": "close"}) from None

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"the body is larger than the limit of {limit} bytes")
