"""Sending any number of requests, a window at a time."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

from tqdm import tqdm

from pdloop.api.requests import Request
from pdloop.client.blocking import BlockingClient

_BAR_AFTER_S = 1


class Batch:
    def __init__(
        self, client: BlockingClient, requests: Sequence[Request], show_progress: bool
    ) -> None:
        self._client, self._requests, self._show_progress = client, requests, show_progress
        self._num_done = 0

    def check(self) -> None:
        self._send("checking", "/check", window=4)

    def run(self, window: int) -> list[Any]:
        return self._send("generating", "", window)

    def _send(self, title: str, suffix: str, window: int) -> list[Any]:
        """Send all requests. The caller's thread draws the bar, so notebooks show it in place."""
        self._num_done, total = 0, len(self._requests)
        future = self._client.start(self._gather(suffix, window))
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
            return self._client.result(future)
        finally:
            future.cancel()
            bar.close()

    async def _gather(self, suffix: str, window: int) -> list[Any]:
        replies: list[Any] = [None] * len(self._requests)
        unsent = enumerate(self._requests)

        async def work() -> None:
            for number, request in unsent:
                try:
                    replies[number] = await self._client.fetch(request.path + suffix, request.body)
                except (ValueError, RuntimeError) as error:
                    kind = ValueError if isinstance(error, ValueError) else RuntimeError
                    raise kind(f"prompt {number}: {error}") from None
                self._num_done += 1

        tasks = [asyncio.create_task(work()) for _ in range(min(window, len(replies)))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return replies
