"""Reading bodies in bounded memory, however many arrive at once."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from functools import partial

from fastapi import Request

from router.counters import Resource, SharedCounters
from router.errors import ApiError, overloaded
from router.settings import RouterSettings

_SMALL_BYTES = 2**15
_LARGE_BYTES = 2**18
_MAX_PARSING = 2  # large bodies, since a parsed one takes several times its size in memory


class BodyReader:
    def __init__(self, settings: RouterSettings, counters: SharedCounters) -> None:
        self._settings, self._counters = settings, counters
        self._large_permits = asyncio.Semaphore(_MAX_PARSING)
        # These leave some of the event loop's threads free for small bodies.
        self._medium_permits = asyncio.Semaphore(min(max(2, (os.cpu_count() or 1) // 2), 16))

    @asynccontextmanager
    async def read(self, http: Request) -> AsyncIterator[bytearray]:
        """Yield the body. It takes a permit only once it has arrived, so a stalled one has none."""
        if (encoding := http.headers.get("content-encoding", "").lower()) not in ("", "identity"):
            message = f"the Content-Encoding {encoding[:40]!r} is not supported; send plain JSON"
            raise ApiError(415, message, headers={"Accept-Encoding": "identity"})
        self._check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            await self._receive(http, body)
            async with self.permit(len(body)):
                yield body
        finally:
            self._counters.add(Resource.UPLOAD_BYTES, -len(body))
            body.clear()  # an error's traceback would keep it alive

    def permit(self, size: int) -> AbstractAsyncContextManager[None]:
        """Return what must be held while so many bytes are parsed."""
        permits = self._large_permits if size > _LARGE_BYTES else self._medium_permits
        return permits if size > _SMALL_BYTES else nullcontext()

    def hold(self, size: int) -> Callable[[], None]:
        """Count bytes as those of a body that is being read, and return what releases them."""
        self._check_total(size, uncounted=size)
        self._counters.add(Resource.UPLOAD_BYTES, size)
        return partial(self._counters.add, Resource.UPLOAD_BYTES, -size)

    @contextmanager
    def growing(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that holds more and more bytes for one body, until the block ends."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._check_total(held + size, uncounted=size)
            self._counters.add(Resource.UPLOAD_BYTES, size)
            held += size

        try:
            yield hold
        finally:
            self._counters.add(Resource.UPLOAD_BYTES, -held)

    async def _receive(self, http: Request, body: bytearray) -> None:
        seconds = self._settings.upload_timeout_s
        try:
            async with asyncio.timeout(seconds):
                async for part in http.stream():
                    body += part
                    self._counters.add(Resource.UPLOAD_BYTES, len(part))
                    self._check_size(len(body))
                    self._check_total(len(body))
        except TimeoutError:
            message = f"the body did not arrive within {seconds:g} s"
            raise ApiError(408, message, headers={"Connection": "close"}) from None

    def _check_total(self, size: int, uncounted: int = 0) -> None:
        limit = max(self._settings.max_upload_bytes, self._settings.max_body_bytes)
        if size > _LARGE_BYTES and self._counters.total(Resource.UPLOAD_BYTES) + uncounted > limit:
            raise overloaded(f"the bodies being read are over the limit of {limit} bytes")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"the body is larger than the limit of {limit} bytes")
