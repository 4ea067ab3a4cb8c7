"""The queue of a request's output deltas that its client has not read yet."""

import asyncio
from collections.abc import Callable, Sequence

from router.dispatch.generation import Generation, OutputDelta
from router.errors import ApiError


class OutputQueue:
    """An output queue buffers deltas, and wakes paused choices once the client has caught up."""

    def __init__(
        self, generations: Sequence[Generation], wake: Callable[[list[Generation]], None]
    ) -> None:
        self.generations = generations
        self.paused: list[Generation] = []
        self._wake = wake
        self._unread: asyncio.Queue[OutputDelta | ApiError] = asyncio.Queue()

    @property
    def unread(self) -> int:
        return self._unread.qsize()

    def put(self, item: OutputDelta | ApiError) -> None:
        self._unread.put_nowait(item)

    async def get(self) -> OutputDelta:
        if self.paused and self._unread.empty():
            paused, self.paused = self.paused, []
            self._wake(paused)
        if isinstance(item := await self._unread.get(), ApiError):
            raise item
        return item
