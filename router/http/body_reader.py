"""Reading bodies in bounded memory, however many arrive at once."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from enum import IntEnum
from functools import partial

from fastapi import Request

from router.counters import Resource, SharedCounters
from router.errors import ApiError, overloaded
from router.settings import RouterSettings

_SMALL_BYTES = 2**15
_LARGE_BYTES = 2**18
_MAX_PARSING = 2  # large bodies, since a parsed one takes several times its size in memory
_MAX_SMALL = 16  # a longer queue for the threads would only keep other tenants' bodies waiting


class _Size(IntEnum):
    SMALL, MEDIUM, LARGE = range(3)


class BodyReader:
    def __init__(self, settings: RouterSettings, counters: SharedCounters) -> None:
        self._settings, self._counters = settings, counters
        # Medium bodies leave some of the event loop's threads free for small ones.
        medium = min(max(2, (os.cpu_count() or 1) // 2), 16)
        limits = {_Size.SMALL: _MAX_SMALL, _Size.MEDIUM: medium, _Size.LARGE: _MAX_PARSING}
        # Each size has permits for each tenant, and under None those that all tenants share.
        self._permits = {
            size: defaultdict[str | None, asyncio.Semaphore](partial(asyncio.Semaphore, limit))
            for size, limit in limits.items()
        }

    @asynccontextmanager
    async def read(self, http: Request) -> AsyncIterator[bytearray]:
        """Yield the body. It takes a permit only once it has arrived, so a stalled one has none."""
        if (encoding := http.headers.get("content-encoding", "").lower()) not in ("", "identity"):
            message = f"the Content-Encoding {encoding[:40]!r} is not supported; send plain JSON"
            raise ApiError(415, message, headers={"Accept-Encoding": "identity"})
        self._check_size(int(http.headers.get("content-length", 0)))
        body, tenant = bytearray(), http.state.tenant
        try:
            await self._receive(http, body)
            async with self.permit(len(body), tenant):
                yield body
        finally:
            self._counters.add(Resource.UPLOAD_BYTES, -len(body), tenant)
            body.clear()  # an error's traceback would keep it alive

    @asynccontextmanager
    async def permit(self, size: int, tenant: str) -> AsyncIterator[None]:
        """Hold this while so many bytes are parsed. Tenants take turns, each from its own queue."""
        kind = _Size((size > _SMALL_BYTES) + (size > _LARGE_BYTES))
        async with self._permits[kind][tenant], self._permits[kind][None]:
            yield

    def hold(self, size: int, tenant: str) -> Callable[[], None]:
        """Count bytes as those of a body that is being read, and return what releases them."""
        self._counters.add(Resource.UPLOAD_BYTES, size, tenant)
        release = partial(self._counters.add, Resource.UPLOAD_BYTES, -size, tenant)
        try:
            self._check_total(tenant, size)
        except ApiError:
            release()
            raise
        return release

    @contextmanager
    def growing(self, tenant: str) -> Iterator[Callable[[int], None]]:
        """Yield a function that holds more and more bytes for one body, until the block ends."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._counters.add(Resource.UPLOAD_BYTES, size, tenant)
            held += size
            self._check_total(tenant, held)

        try:
            yield hold
        finally:
            self._counters.add(Resource.UPLOAD_BYTES, -held, tenant)

    async def _receive(self, http: Request, body: bytearray) -> None:
        seconds, tenant = self._settings.upload_timeout_s, http.state.tenant
        try:
            async with asyncio.timeout(seconds):
                async for part in http.stream():
                    body += part
                    self._counters.add(Resource.UPLOAD_BYTES, len(part), tenant)
                    self._check_size(len(body))
                    self._check_total(tenant, len(body))
        except TimeoutError:
            message = f"the body did not arrive within {seconds:g} s"
            raise ApiError(408, message, headers={"Connection": "close"}) from None

    def _check_total(self, tenant: str, size: int) -> None:
        """Check a body whose `size` is counted. Its images may put it over the limit by itself."""
        limit = max(self._settings.max_upload_bytes, self._settings.max_body_bytes)
        if size > _LARGE_BYTES and (
            size > limit or self._counters.refuses(Resource.UPLOAD_BYTES, limit, tenant, size)
        ):
            raise overloaded(f"the bodies being read are over the limit of {limit} bytes")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"the body is larger than the limit of {limit} bytes")
