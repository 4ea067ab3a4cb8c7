"""Sending any number of requests, a window at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import wait
from typing import Any

from tqdm import tqdm

from pdloop.api.requests import HttpRequest
from pdloop.api.results import BatchError, RequestOutput, read_result
from pdloop.client.blocking import BlockingClient

_BAR_AFTER_S = 1

_Send = Callable[[int, HttpRequest], Awaitable[None]]  # takes a request's index, and the request


class RequestBatch:
    def __init__(
        self, client: BlockingClient, requests: Sequence[HttpRequest], show_progress: bool
    ) -> None:
        self._client, self._requests, self._show_progress = client, requests, show_progress
        self._num_done = 0

    def check(self) -> None:
        """Raise for the first request that is found to be bad."""

        async def send(number: int, request: HttpRequest) -> None:
            try:
                await self._client.fetch(f"{request.path}/check", request.body)
            except (ValueError, RuntimeError) as error:
                kind = ValueError if isinstance(error, ValueError) else RuntimeError
                raise kind(f"prompt {number}: {error}") from None

        self._send_all("checking", send, window=4)

    def run(self, window: int) -> list[RequestOutput]:
        """Return each request's result. If any fails, the others go on, and then this raises."""
        results: list[Any] = [None] * len(self._requests)
        errors: dict[int, Exception] = {}

        async def send(number: int, request: HttpRequest) -> None:
            try:
                reply = await self._client.fetch(request.path, request.body)
                results[number] = read_result(request.text, reply["prompt_token_ids"], reply)
            except (ValueError, RuntimeError) as error:
                errors[number] = error

        try:
            self._send_all("generating", send, window)
        except RuntimeError as closed:
            errors = {at: errors.get(at, closed) for at, done in enumerate(results) if not done}
        if errors:
            raise BatchError(results, dict(sorted(errors.items())))
        return results

    def _send_all(self, title: str, send: _Send, window: int) -> None:
        """Send all requests. The caller's thread draws the bar, so notebooks show it in place."""
        self._num_done, total = 0, len(self._requests)
        future = self._client.start(self._gather(send, window))
        bar = tqdm(
            desc=title,
            total=total,
            unit="prompt",
            delay=_BAR_AFTER_S,
            disable=not self._show_progress,
        )
        try:
            while not future.done():
                wait([future], timeout=0.2)
                bar.update(self._num_done - bar.n)
            self._client.result(future)
        finally:
            future.cancel()
            bar.close()

    async def _gather(self, send: _Send, window: int) -> None:
        unsent = enumerate(self._requests)

        async def work() -> None:
            for number, request in unsent:
                await send(number, request)
                self._num_done += 1

        tasks = [asyncio.create_task(work()) for _ in range(min(window, len(self._requests)))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
