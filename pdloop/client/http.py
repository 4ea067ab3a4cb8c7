"""Asynchronous requests to an OpenAI-style server."""

import json
import resource
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from math import inf
from pathlib import Path

import aiohttp

from pdloop.client.sse import SseParser

_CONNECT_S = 30


class RequestError(Exception):
    """A request has failed. `cause` is the same for all failures of one kind."""

    def __init__(self, cause: str, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.cause, self.status = cause, status


def max_open_requests(slots: int) -> int:
    """Return how many requests keep so many slots busy, as far as this process may open sockets."""
    return min(slots, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)


class HttpClient:
    """A client belongs to the event loop in which it was made.

    With `is_timed`, each request is one exchange on a new connection. A kept connection that the
    server closes just as it is reused would otherwise count as a failed request. With the file
    of a `certificate`, it trusts only that, under any host name.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout_s: float | None = None,
        is_timed: bool = False,
        certificate: str | None = None,
    ) -> None:
        self.url, self._timeout_s, self._is_timed = url, timeout_s, is_timed
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        connect_s = None if timeout_s else _CONNECT_S
        trust = _trust_only(certificate) if certificate else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=is_timed, ssl=trust),
            timeout=aiohttp.ClientTimeout(timeout_s, sock_connect=connect_s, ceil_threshold=inf),
            headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def fetch(self, path: str, body: bytes | None = None, key: str | None = None) -> bytes:
        """Return the whole reply to a POST of `body`, or to a GET. `key` replaces the client's."""
        async with self._send(path, body, key) as response:
            return await response.read()

    async def events(self, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
        """Yield the data of each server-sent event of the reply, as it arrives."""
        parser = SseParser()
        async with self._send(path, body) as response:
            async for received in response.content.iter_any():
                for data in parser.feed(received):
                    yield data
        for data in parser.feed(b"\n"):
            yield data

    @asynccontextmanager
    async def _send(
        self, path: str, body: bytes | None, key: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "GET" if body is None else "POST", self.url + path
        headers = {"Authorization": f"Bearer {key}"} if key else None
        request = self._session.request(
            method, url, data=body, headers=headers, allow_redirects=not self._is_timed
        )
        try:
            async with request as response:
                if (status := response.status) != 200:
                    message = error_message(await response.read())
                    raise RequestError(f"HTTP {status}", message, status)
                yield response
        except TimeoutError:
            seconds = self._timeout_s or _CONNECT_S
            raise RequestError("timeout", f"not finished after {seconds:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise RequestError("no connection", _describe(error.os_error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise RequestError("broken stream", _describe(error)) from None


def error_message(body: bytes) -> str:
    """Return the message in an error's body as one line, whichever shape the server gives it."""
    try:
        found = json.loads(body)
    except ValueError:
        found = " ".join(body.decode(errors="replace").split())[:300]
    for key in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return " ".join(str(found).split())


def _trust_only(certificate: str) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=Path(certificate).expanduser())
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _describe(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
