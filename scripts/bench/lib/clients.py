"""Clients that send request after request in the background, for as long as a block lasts."""

import asyncio
import json
import random
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from pdloop.client.http import HttpClient, RequestError


class Shape(NamedTuple):
    clients: int
    prompt: int
    outputs: int
    n: int = 1
    priority: int = 0
    stream: bool = True

    def body(self, vocab: int) -> bytes:
        """Return a new prompt. Lengths vary by a fifth, so that requests do not end together."""
        prompt, outputs = (round(n * random.uniform(0.8, 1.2)) for n in (self.prompt, self.outputs))
        fields = {"prompt": random.choices(range(9, vocab), k=prompt), "max_tokens": outputs}
        more = {"n": self.n, "priority": self.priority, "stream": self.stream, "ignore_eos": True}
        return json.dumps(fields | more).encode()


@contextmanager
def sending(url: str, shape: Shape, key: str | None = None, vocab: int = 9999) -> Iterator[Counter]:
    """Yield the running counts of `tokens`, of `requests`, and of each status of a refusal."""
    counts, loop = Counter(), asyncio.new_event_loop()

    async def send(client: HttpClient) -> None:
        while True:
            try:
                if shape.stream:
                    async for _ in client.events("/v1/completions", shape.body(vocab)):
                        counts["tokens"] += 1
                else:
                    await client.fetch("/v1/completions", shape.body(vocab))
                counts["requests"] += 1
            except RequestError as error:
                counts[error.status] += 1
                await asyncio.sleep(1)

    async def run() -> None:
        client = HttpClient(url, key)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(*(send(client) for _ in range(shape.clients)))
        await client.aclose()

    task = loop.create_task(run())
    (thread := threading.Thread(target=loop.run_until_complete, args=(task,))).start()
    try:
        yield counts
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
