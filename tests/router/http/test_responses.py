"""How a stream's events are gathered into writes."""

import asyncio

from router.dispatch.output_queue import OutputQueue
from router.errors import ApiError
from router.http.responses import _writes


def test_waiting_events_share_a_write_of_bounded_size_and_none_waits_for_a_later_one():
    outputs = OutputQueue([], wake=None)

    async def chunks():
        while True:
            yield await outputs.get()

    async def scenario():
        writes = _writes(chunks(), outputs, lambda error: f"error: {error}".encode())

        async def next_write(*items):
            for item in items:
                outputs.put(item)
            return await asyncio.wait_for(anext(writes), 5)

        assert await next_write(b"a") == b"a"
        assert await next_write(b"b", b"c", b"") == b"bc"
        assert (await next_write(*[b"x" * 10_000] * 3)) == b"x" * 20_000
        last = await next_write(ApiError(503, "gone"))
        assert last == b"x" * 10_000 + b"error: gone"

    asyncio.run(scenario())
