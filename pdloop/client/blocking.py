"""A blocking client of the router. Its event loop has its own thread, so it works inside any."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Coroutine, Generator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import aiohttp

Result = TypeVar("Result")


class Client:
    """A request that is refused raises `ValueError`, and any other failure `RuntimeError`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = self.call(_open_session(api_key))

    def close(self) -> None:
        self.call(self._end_requests())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Cancelling the future closes its connections, which aborts their requests."""
        if self._loop.is_closed():
            work.close()
            raise RuntimeError("the cluster has been closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def fetch(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        async with self._request(path, body) as response:
            return json.loads(await response.read())

    def events(self, path: str, body: Mapping[str, Any]) -> Generator[Any, None, None]:
        queue: SimpleQueue[Any] = SimpleQueue()
        future = self.start(self._relay(path, {**body, "stream": True}, queue))
        future.add_done_callback(lambda _: queue.put(None))
        try:
            yield from iter(queue.get, None)
            if future.cancelled():
                raise RuntimeError("the cluster has been closed")
            future.result()
        finally:
            future.cancel()

    async def _relay(self, path: str, body: Mapping[str, Any], queue: SimpleQueue[Any]) -> None:
        async with self._request(path, body) as response:
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if payload == b"[DONE]":
                        return
                    if "error" in (event := json.loads(payload)):
                        raise RuntimeError(_message(payload))
                    queue.put(event)
        raise RuntimeError("the reply broke off")

    @asynccontextmanager
    async def _request(
        self, path: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Waits for as long as the cluster is full."""
        method, data = ("GET", None) if body is None else ("POST", _encode(body))
        try:
            while True:
                async with self._session.request(method, self._url + path, data=data) as response:
                    if response.status == 200:
                        yield response
                        return
                    message = _message(await response.read())
                if response.status == 401:
                    message = "the API key is missing or wrong; give it with --api-key"
                if response.status != 429:
                    raise (ValueError if response.status < 500 else RuntimeError)(message)
                await asyncio.sleep(1)
        except (aiohttp.ClientError, OSError) as error:
            raise RuntimeError(f"no answer from {self._url}: {error}") from None

    async def _end_requests(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self._session.close()


async def _open_session(api_key: str | None) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    timeout = aiohttp.ClientTimeout(sock_connect=30)  # a reply may take any time
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=timeout, headers=headers
    )


def _encode(body: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):  # numpy's and torch's
            return value.tolist()
        return dict(value) if isinstance(value, Mapping) else list(value)

    try:
        return json.dumps(body, allow_nan=False, default=plain).encode()
    except (TypeError, ValueError) as error:
        if len(body) > 1:  # find the field
            for name, value in body.items():
                _encode({name: value})
        raise ValueError(f"{', '.join(body)} cannot be sent as JSON: {error}") from None


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return " ".join(body.decode(errors="replace").split())[:300]
