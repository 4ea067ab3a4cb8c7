"""The thread that owns a process's NIXL agent and its channels to peers."""

import threading
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, Protocol

from transport.channel import Channel, wait
from transport.mailbox import Mailbox

Arguments = ParamSpec("Arguments")

_BUSY_POLL_S = 0.001
_IDLE_POLL_S = 0.1


class Handler(Protocol):
    @property
    def busy(self) -> bool:
        """Whether a read may be in flight in either direction. Both ends must poll to finish it."""

    def handle(self, peer: str, message: object, /) -> None: ...

    def tick(self) -> None: ...


class TransferThread(threading.Thread):
    """This thread never ends, because memory must stay registered while reads are in flight."""

    def __init__(self, channels: list[Channel], poll: Callable[[], None], handler: Handler) -> None:
        super().__init__(name="transfer", daemon=True)
        self.iterations = 0
        self._channels = channels
        self._poll = poll
        self._handler = handler
        self._calls: Mailbox[Callable[[], None]] = Mailbox()

    def call(
        self, function: Callable[Arguments, None], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """Have the thread call `function`. Calls keep their order."""
        self._calls.put(partial(function, *args, **kwargs))

    def run(self) -> None:
        while True:
            wait(
                self._channels, [self._calls], _BUSY_POLL_S if self._handler.busy else _IDLE_POLL_S
            )
            for call in self._calls.take_all():
                call()
            for channel in self._channels:
                for peer, message in channel.receive():
                    self._handler.handle(peer, message)
            self._poll()
            self._handler.tick()
            self.iterations += 1
