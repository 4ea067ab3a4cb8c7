"""Remote calls over any kind of connection. A reply carries the id of the request it answers."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any

from msgspec import Struct
from msgspec.structs import replace


class RpcRequest(Struct, kw_only=True):
    call_id: int = 0


class RpcReply(Struct, kw_only=True):
    call_id: int = 0

    def to(self, request: RpcRequest) -> "RpcReply":
        return replace(self, call_id=request.call_id)


class PendingCalls:
    """This holds the calls to one peer that await their replies, which may come in any order."""

    def __init__(self) -> None:
        self._ids = count()
        self._replies: dict[int, asyncio.Future[Any]] = {}

    def call(
        self, send: Callable[[RpcRequest], None], request: RpcRequest, timeout_s: float | None
    ) -> asyncio.Future[Any]:
        """Send a request now. The result is its reply, or None if the time runs out first."""
        loop, call_id = asyncio.get_running_loop(), next(self._ids)
        self._replies[call_id] = reply = loop.create_future()
        reply.add_done_callback(lambda _: self._replies.pop(call_id))
        if timeout_s is not None:
            loop.call_later(timeout_s, self.finish, call_id, None)
        send(replace(request, call_id=call_id))
        return reply

    def finish(self, call_id: int, reply: RpcReply | None) -> None:
        """Give a call its result. A reply that comes too late is dropped."""
        if (waiting := self._replies.get(call_id)) and not waiting.done():
            waiting.set_result(reply)

    def finish_all(self, reply: RpcReply | None = None) -> None:
        for call_id in self._replies:
            self.finish(call_id, reply)
