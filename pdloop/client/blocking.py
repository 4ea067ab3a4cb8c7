"""A blocking client. Its event loop has its own thread, so it also works inside another loop."""

import asyncio
import json
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import aclosing
from queue import SimpleQueue
from typing import Any, TypeVar

from pdloop.client.http import HttpClient, RequestError, error_message
from pdloop.client.sse import DONE

Result = TypeVar("Result")

_CLOSED = "the cluster has been closed"


class BlockingClient:
    """A request that is refused raises `ValueError`, and any other failure `RuntimeError`."""

    def __init__(self, url: str, api_key: str | None, certificate: str | None = None) -> None:
        self._pid, self._lock, self._is_closed = os.getpid(), threading.Lock(), False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

        async def open_client() -> HttpClient:
            return HttpClient(url, api_key, certificate=certificate)

        self._http = self.start(open_client()).result()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(self._end_requests(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Run `work` in the client's loop. Cancelling the future aborts its requests."""
        try:
            self._check_process()
            with self._lock:
                if self._is_closed:
                    raise RuntimeError(_CLOSED)
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:
            work.close()
            raise

    def result(self, future: Future[Result]) -> Result:
        try:
            return future.result()
        except CancelledError:
            raise RuntimeError(_CLOSED) from None

    def request(
        self, path: str, body: Mapping[str, Any] | None = None, key: str | None = None
    ) -> Any:
        future = self.start(self.fetch(path, body, key))
        try:
            return self.result(future)
        finally:
            future.cancel()

    async def fetch(
        self, path: str, body: Mapping[str, Any] | None = None, key: str | None = None
    ) -> Any:
        data = None if body is None else _encode(body)
        return json.loads(await self._when_admitted(lambda: self._http.fetch(path, data, key)))

    def events(self, path: str, body: Mapping[str, Any]) -> Generator[Any, None, None]:
        queue: SimpleQueue[Any] = SimpleQueue()
        data = _encode({**body, "stream": True})
        future = self.start(self._when_admitted(lambda: self._relay(path, data, queue)))
        future.add_done_callback(lambda _: queue.put(None))
        try:
            for event in iter(queue.get, None):
                yield event
                self._check_process()
            self.result(future)
        finally:
            future.cancel()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:  # the loop's thread is not in this process
            raise RuntimeError(
                "a cluster cannot be used after a fork; "
                "call it from the process that made it, or send HTTP requests to its url"
            )

    async def _relay(self, path: str, body: bytes, queue: SimpleQueue[Any]) -> None:
        async with aclosing(self._http.events(path, body)) as events:
            async for data in events:
                if data == DONE:
                    return
                if "error" in (event := json.loads(data)):
                    raise RuntimeError(error_message(data))
                queue.put(event)
        raise RuntimeError("the reply broke off")

    async def _when_admitted(self, send: Callable[[], Awaitable[Result]]) -> Result:
        """Send a request, and send it again for as long as the cluster is full."""
        while True:
            try:
                return await send()
            except RequestError as error:
                if error.status is None:
                    raise RuntimeError(f"no answer from {self._http.url}: {error}") from None
                if error.status == 401:
                    key = "admin" if "admin key" in str(error) else "API"
                    advice = f"set --{key.lower()}-key"
                    raise ValueError(f"the {key} key is missing or wrong; {advice}") from None
                if error.status != 429:
                    raise (ValueError if error.status < 500 else RuntimeError)(str(error)) from None
            await asyncio.sleep(1)

    async def _end_requests(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self._http.aclose()


def _encode(body: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):  # an array of numpy or torch
            return value.tolist()
        return dict(value) if isinstance(value, Mapping) else list(value)

    try:
        return json.dumps(body, allow_nan=False, default=plain).encode()
    except (TypeError, ValueError) as error:
        if len(body) > 1:  # Encode each field alone, so that the error names the bad one.
            for name, value in body.items():
                _encode({name: value})
        raise ValueError(f"{', '.join(body)} cannot be sent as JSON: {error}") from None
