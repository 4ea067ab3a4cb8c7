"""Starting and stopping the process that serves a `Cluster`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

BOOTSTRAP = str(Path(__file__).parents[2] / "pd" / "bootstrap.py")
_COMMAND = sys.executable, "-P", BOOTSTRAP, "pdloop.api.server"
_STOP_S = 20
_ENDED = "the cluster ended while it was starting; standard error has the cause"


class ServerProcess:
    """The server watches this process, and so cannot outlive it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        ours, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C interrupts a call, but not the cluster
            )
        try:
            with ours:
                self.url, self.api_key, self.certificate = _start(ours, settings)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        with self._process:
            self._process.send_signal(signal.SIGINT)  # SIGTERM would wait for open streams
            try:
                self._process.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                self._process.kill()


def _start(server: Connection, settings: Mapping[str, Any]) -> tuple[str, str | None, str | None]:
    """Exchange JSON with the server, since a user's module may have the name of `transport`."""
    try:
        server.send_bytes(json.dumps(settings, default=str).encode())
        fields = json.loads(server.recv_bytes())
    except (EOFError, ConnectionError):
        raise RuntimeError(_ENDED) from None
    if "error" in fields:
        raise ValueError(fields["error"])
    return fields["url"], fields["api_key"], fields["certificate"]
