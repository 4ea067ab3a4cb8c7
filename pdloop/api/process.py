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
                fields = _start(ours, settings)
        except BaseException:
            self.stop()
            raise
        self.url: str = fields["url"]
        self.api_key, self.admin_key = fields["api_key"], fields["admin_key"]
        self.certificate = fields["certificate"]

    def stop(self) -> None:
        with self._process:
            self._process.send_signal(signal.SIGINT)  # SIGTERM would wait for open streams
            try:
                self._process.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                self._process.kill()


def _start(server: Connection, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Exchange JSON with the server, since a user's module may have the name of `transport`."""
    try:
        server.send_bytes(json.dumps(settings, default=str).encode())
        fields: dict[str, Any] = json.loads(server.recv_bytes())
    except (EOFError, ConnectionError):
        raise RuntimeError(_ENDED) from None
    if "error" in fields:
        raise ValueError(fields["error"])
    return fields
