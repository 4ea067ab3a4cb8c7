"""Reading bodies in bounded memory, however many arrive at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import Request

from router.errors import ApiError
from router.settings import RouterSettings

_LARGE_BYTES = 2**18
_MAX_LARGE_BODIES = 2  # a parsed body can take thirty times its size in memory


class BodyReader:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._permits = asyncio.Semaphore(_MAX_LARGE_BODIES)

    @asynccontextmanager
    async def read(self, http: Request) -> AsyncIterator[bytearray]:
        """Yield the body. A large one waits in its socket for a permit, held for the block."""
        self._check_size(int(http.headers.get("content-length", 0)))
        body, parts = bytearray(), http.stream()
        async with AsyncExitStack() as stack:
            if await self._read_past(_LARGE_BYTES, body, parts):
                await stack.enter_async_context(self._permits)
                await self._read_past(self._settings.max_body_bytes, body, parts)
            yield body

    async def _read_past(self, size: int, body: bytearray, parts: AsyncIterator[bytes]) -> bool:
        """Read until `body` is longer than `size`. Return False if the body ends first."""
        seconds = self._settings.upload_timeout_s
        try:
            async with asyncio.timeout(seconds):
                async for part in parts:
                    body += part
                    self._check_size(len(body))
                    if len(body) > size:
                        return True
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {seconds:g} s") from None
        return False

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"the body is larger than the limit of {limit} bytes")
