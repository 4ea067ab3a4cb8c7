"""Fetching images by URL, only from the hosts that the operator has allowed."""

import asyncio
from collections.abc import Callable, Sequence

import aiohttp
from yarl import URL

from router.errors import refusal
from router.settings import RouterSettings
from router.text.conversation import ImagePart

_MAX_REDIRECTS, _MAX_CONNECTIONS = 5, 8
_REDIRECTS = 301, 302, 303, 307, 308


class Fetcher:
    """It fetches the images of one request, which together get a body's size and one timeout."""

    def __init__(self, settings: RouterSettings, hold: Callable[[int], None]) -> None:
        """`hold` is told of all bytes as they arrive, and may raise `ApiError`."""
        self._settings, self._hold, self._size = settings, hold, 0

    async def fetch(self, parts: Sequence[ImagePart]) -> list[bytes]:
        urls = [self._allowed(part, part.source) for part in parts]
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
        ) as session:
            pairs = zip(parts, urls, strict=True)
            tasks = [asyncio.create_task(self._fetch(session, *pair)) for pair in pairs]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def _fetch(self, session: aiohttp.ClientSession, part: ImagePart, url: URL) -> bytes:
        seconds = self._settings.image_timeout_s
        try:
            async with asyncio.timeout(seconds):
                for _ in range(1 + _MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS:
                            return await self._read(reply, part)
                        url = self._allowed(part, reply.headers.get("Location", ""), base=url)
            problem = f"is redirected more than {_MAX_REDIRECTS} times"
        except TimeoutError:
            problem = f"did not arrive within {seconds:g} s"
        except (aiohttp.ClientError, OSError, ValueError):  # the cause could describe the network
            problem = f"could not be fetched from {url.host}"
        raise refusal(f"{part.place} {problem}")

    async def _read(self, reply: aiohttp.ClientResponse, part: ImagePart) -> bytes:
        if reply.status != 200:
            raise refusal(f"{part.place} could not be fetched: its host answered {reply.status}")
        file, limit = bytearray(), self._settings.max_body_bytes
        async for piece in reply.content.iter_any():
            self._size += len(piece)
            if self._size > limit:
                raise refusal(f"{part.place} takes the request's images over {limit} bytes")
            self._hold(len(piece))
            file += piece
        return bytes(file)

    def _allowed(self, part: ImagePart, given: str, base: URL | None = None) -> URL:
        how = "is redirected to" if base else "has"
        try:
            url = base.join(URL(given)) if base else URL(given)
        except ValueError:
            raise refusal(f"{part.place} {how} a URL that is not valid") from None
        if url.scheme not in ("http", "https"):
            raise refusal(f"{part.place} {how} a URL that is neither HTTP nor a data URL")
        if url.raw_host not in self._settings.allowed_media_domains:
            problem = "a host that --allowed-media-domains does not list; send it as a data URL"
            raise refusal(f"{part.place} {how} a URL of {problem}")
        return url
