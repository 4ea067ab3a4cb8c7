"""The thread that owns a process's NIXL agent and its channels to peers."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import ParamSpec, Protocol

from transport.channel import Channel, Waitable, wait
from transport.mailbox import Mailbox

Arguments = ParamSpec("Arguments")

_BUSY_POLL_S = 0.001
_IDLE_POLL_S = 0.1


class Handler(Protocol):
    @property
    def busy(self) -> bool:
        """Whether a read may be in flight in either direction. Both ends must poll to finish it."""

    def poll(self) -> None:
        """Act on all that has arrived or has ended, without waiting."""


class TransferThread(threading.Thread):
    """This thread never ends, because memory must stay registered while reads are in flight."""

    def __init__(
        self, handler: Handler, sources: Sequence[Channel | Waitable], attach: Callable[[], None]
    ) -> None:
        """The thread calls `attach` before all else, to get the use of the registered memory."""
        super().__init__(name="transfer", daemon=True)
        self.iterations = 0
        self._handler, self._attach = handler, attach
        self._calls: Mailbox[Callable[[], None]] = Mailbox()
        self._sources = (*sources, self._calls)

    def call(
        self, function: Callable[Arguments, None], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """Have the thread call `function`. Calls keep their order."""
        self._calls.put(partial(function, *args, **kwargs))

    def run(self) -> None:
        self._attach()
        while True:
            wait(self._sources, _BUSY_POLL_S if self._handler.busy else _IDLE_POLL_S)
            for call in self._calls.take_all():
                call()
            self._handler.poll()
            self.iterations += 1
