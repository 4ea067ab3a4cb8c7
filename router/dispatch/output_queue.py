"""The queue of a request's output deltas that its client has not read yet."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from router.dispatch.generation import Generation, OutputDelta
from router.errors import ApiError


class OutputQueue:
    """An output queue buffers deltas, and wakes paused choices once the client has caught up.

    It has one reader, and so costs a token far less than an `asyncio.Queue`.
    """

    def __init__(
        self, generations: Sequence[Generation], wake: Callable[[list[Generation]], None]
    ) -> None:
        self.generations = generations
        self.paused: list[Generation] = []
        self.unread: deque[OutputDelta | ApiError] = deque()
        self._wake = wake
        self._loop: asyncio.AbstractEventLoop | None = None
        self._reader: asyncio.Future[None] | None = None

    def put(self, item: OutputDelta | ApiError) -> None:
        self.unread.append(item)
        if reader := self._reader:
            self._reader = None
            if not reader.cancelled():
                reader.set_result(None)

    def wake_paused(self) -> None:
        paused, self.paused = self.paused, []
        self._wake(paused)

    async def get(self) -> OutputDelta:
        if self.paused and not self.unread:
            self.wake_paused()
        if not self.unread:
            self._loop = self._loop or asyncio.get_running_loop()  # which costs a system call
            self._reader = reader = self._loop.create_future()
            await reader
        if isinstance(item := self.unread.popleft(), ApiError):
            raise item
        return item
