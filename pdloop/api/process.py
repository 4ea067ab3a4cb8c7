"""Starting and stopping the process that serves a `Cluster`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

BOOTSTRAP = str(Path(__file__).parents[2] / "pd" / "bootstrap.py")
_COMMAND = sys.executable, "-P", BOOTSTRAP, "pdloop.api.server"
_STOP_S = 20


class ServerProcess:
    """The server watches this process, and so cannot outlive it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        request = json.dumps(settings, default=str).encode() + b"\n"
        read_end, write_end = os.pipe()
        with os.fdopen(read_end, "rb") as answer:
            try:
                self._process = subprocess.Popen(
                    [*_COMMAND, str(write_end), str(os.getpid())],
                    stdin=subprocess.PIPE,
                    pass_fds=[write_end],
                    start_new_session=True,  # Ctrl-C interrupts a call, but not the cluster
                )
            finally:
                os.close(write_end)
            try:
                assert self._process.stdin is not None
                self._process.stdin.write(request)
                self._process.stdin.flush()
                self.url, self.api_key, self.certificate = _parse_answer(answer.readline())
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


def _parse_answer(answer: bytes) -> tuple[str, str | None, str | None]:
    if not answer:
        raise RuntimeError("the cluster ended while it was starting; standard error has the cause")
    fields = json.loads(answer)
    if "error" in fields:
        raise ValueError(fields["error"])
    return fields["url"], fields["api_key"], fields["certificate"]
