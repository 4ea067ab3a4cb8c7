"""Starting a process of ours. Its standard input is a socket, whose first message is its spec."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pd.host.lifetime import die_with_parent
from transport.codec import Codec
from transport.pipe import Pipe

Spec = TypeVar("Spec")

_BOOTSTRAP = Path(__file__).parents[1] / "bootstrap.py"


def module_command(module: str) -> list[str]:
    return [sys.executable, "-P", str(_BOOTSTRAP), module]


class ChildProcess(subprocess.Popen[bytes]):
    """A child runs a module, which begins with `receive_spec`. The caller must close `socket`."""

    def __init__(self, module: str, spec: object, **options: Any) -> None:
        command = [*module_command(module), str(os.getpid())]
        self.socket, theirs = socket.socketpair()
        with theirs:
            super().__init__(command, stdin=theirs.fileno(), **options)
        self._status: Future[int] = Future()
        self._status.set_running_or_notify_cancel()  # so that a waiter cannot cancel it
        threading.Thread(target=lambda: self._status.set_result(self.wait()), daemon=True).start()
        with suppress(ConnectionError):  # it has ended already, and its status tells why
            Pipe(os.dup(self.socket.fileno()), Codec(1, type(spec))).send(spec)

    async def ended(self) -> int:
        return await asyncio.wrap_future(self._status)


def receive_spec(kind: type[Spec]) -> Spec:
    """Return the spec of this process, which from now on cannot outlive its parent."""
    die_with_parent(int(sys.argv[-1]))
    spec = next(Pipe(os.dup(0), Codec(1, kind)).receive(wait_s=None))
    assert isinstance(spec, kind), spec
    return spec
